module github.com/pinion-ps/pinion/core

go 1.26.0

require (
	github.com/cockroachdb/datadriven v1.0.3
	github.com/dustin/go-humanize v1.1.0
	github.com/stretchr/testify v1.12.1
	go.uber.org/goleak v1.3.0
	golang.org/x/sys v0.51.0
)

require github.com/pmezard/go-difflib v1.0.0 // indirect

require (
	go.yaml.in/yaml/v3 v3.0.5 // indirect
	golang.org/x/text v0.45.0
)
