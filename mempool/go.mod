module github.com/pinion-ps/pinion/mempool

go 1.26.0

require (
	github.com/dustin/go-humanize v1.1.0
	github.com/pinion-ps/pinion/core v0.0.0-20261231233012-18a785db8b42
	github.com/stretchr/testify v1.12.1
	go.uber.org/goleak v1.3.0
	golang.org/x/sys v0.51.0
)

require go.yaml.in/yaml/v3 v3.0.5 // indirect
