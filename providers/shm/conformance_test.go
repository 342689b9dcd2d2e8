package shm_test

import (
	"testing"

	"github.com/pinion-ps/pinion/core/providertest"
	"github.com/pinion-ps/pinion/providers/shm"
)

func TestConformance(t *testing.T) { providertest.Run(t, shm.New()) }
