module github.com/pinion-ps/pinion/providers/ibverbs

go 1.26.0

require (
	github.com/dustin/go-humanize v1.1.0
	github.com/stretchr/testify v1.12.1
	golang.org/x/sys v0.51.0
	pgregory.net/rapid v1.3.0
)

require (
	go.uber.org/goleak v1.3.0 // indirect
	go.yaml.in/yaml/v3 v3.0.5 // indirect
	golang.org/x/text v0.45.0 // indirect
)

require (
	github.com/Mellanox/rdmamap v1.2.0
	github.com/pinion-ps/pinion/core v0.0.0-20261231233012-18a785db8b42
	github.com/vishvananda/netlink v1.3.1
	github.com/vishvananda/netns v0.0.5 // indirect
)
