module github.com/pinion-ps/pinion/providers/gdr

go 1.26.0

require (
	github.com/Mellanox/rdmamap v1.2.0
	github.com/NVIDIA/go-nvml v0.12.9-0
	github.com/dustin/go-humanize v1.1.0
	github.com/pinion-ps/pinion/core v0.0.0-20261231233012-18a785db8b42
	github.com/stretchr/testify v1.12.1
)

require go.yaml.in/yaml/v3 v3.0.5 // indirect

require (
	github.com/vishvananda/netlink v1.3.1 // indirect
	github.com/vishvananda/netns v0.0.5 // indirect
	golang.org/x/sys v0.51.0 // indirect
)
