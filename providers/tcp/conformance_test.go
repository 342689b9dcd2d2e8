package tcp_test

import (
	"testing"

	"github.com/pinion-ps/pinion/core/providertest"
	"github.com/pinion-ps/pinion/providers/tcp"
)

func TestConformance(t *testing.T) { providertest.Run(t, tcp.New()) }
