module github.com/pinion-ps/pinion/providers/all

go 1.26.0

require (
	github.com/pinion-ps/pinion/core v0.0.0-20261231233012-18a785db8b42
	github.com/pinion-ps/pinion/providers/ibverbs v0.0.0-20261231233028-352923157f78
	github.com/pinion-ps/pinion/providers/shm v0.0.0-20261231233028-352923157f78
	github.com/pinion-ps/pinion/providers/tcp v0.0.0-20261231233028-352923157f78
	github.com/stretchr/testify v1.12.1
)

require github.com/NVIDIA/go-nvml v0.12.9-0 // indirect

require (
	github.com/Mellanox/rdmamap v1.2.0 // indirect
	github.com/dustin/go-humanize v1.1.0 // indirect
	github.com/pinion-ps/pinion/providers/gdr v0.0.0-20261231233028-352923157f78
	github.com/vishvananda/netlink v1.3.1 // indirect
	github.com/vishvananda/netns v0.0.5 // indirect
	go.yaml.in/yaml/v3 v3.0.5 // indirect
	golang.org/x/sys v0.51.0 // indirect
)
