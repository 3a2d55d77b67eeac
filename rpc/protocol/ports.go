package protocol

import (
	"strconv"
	"strings"
)

// Port is a TCP port inside that a port on the host's loopback leads to, while the sandbox runs.
type Port struct {
	Port     uint16 `json:"port"`
	HostPort uint16 `json:"hostPort"`
	URL      string `json:"url"`
	// Problem says why HostPort could not be had when the sandbox started.
	Problem string `json:"problem,omitempty"`
}

// PortParams names a port inside. To publish it without HostPort takes a free one, the same each time if it can.
type PortParams struct {
	Sandbox  string `json:"sandbox"`
	Port     uint16 `json:"port"`
	HostPort uint16 `json:"hostPort,omitempty"`
}

// PortListing has a sandbox's published ports, and those inside that accept connections.
type PortListing struct {
	Ports     []Port   `json:"ports"`
	Listening []uint16 `json:"listening"`
}

// Listening says that something inside has begun to accept connections.
type Listening struct {
	// Sandbox is its name.
	Sandbox string `json:"sandbox"`
	Port    uint16 `json:"port"`
	// URL is there if the port is published.
	URL string `json:"url,omitempty"`
}

// ParsePort reads [HOSTPORT:]PORT.
func ParsePort(spec string) (port, hostPort uint16, err error) {
	var numbers []uint16
	for _, part := range strings.SplitN(spec, ":", 2) {
		number, err := strconv.ParseUint(strings.TrimSpace(part), 10, 16)
		if err != nil || number == 0 {
			return 0, 0, Errorf(KindInvalidParams, "%q is not a port to publish", spec).WithHint("write [HOSTPORT:]PORT, as in 3000 or 8080:3000")
		}
		numbers = append(numbers, uint16(number))
	}
	if len(numbers) == 1 {
		return numbers[0], 0, nil
	}
	return numbers[1], numbers[0], nil
}
