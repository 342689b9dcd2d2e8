// Package optimize applies gradients, by the formulas of PyTorch's optimisers where it has them.
package optimize

import (
	"encoding/binary"
	"math"
	"unsafe"

	"github.com/pinion-ps/pinion/core"
)

// A Kind is an optimiser, as far as its state goes.
type Kind uint8

// The kinds. SGD has no state, so it goes with any other.
const (
	SGD Kind = iota
	Momentum
	Adagrad
	Adam
	AdamW
	RowWiseAdagrad
	FTRL
	kinds
)

// MaxStates is the most arrays of state that a kind has.
const MaxStates = 2

var (
	names  = [kinds]string{"sgd", "momentum", "adagrad", "adam", "adamw", "rowwise_adagrad", "ftrl"}
	states = [kinds][]string{nil, {"momentum_buffer"}, {"sum"}, {"exp_avg", "exp_avg_sq"}, {"exp_avg", "exp_avg_sq"}, {"sum"}, {"z", "n"}}
)

func (k Kind) String() string { return names[k] }

// States names the kind's arrays of state, as PyTorch does.
func (k Kind) States() []string { return states[k] }

// StateWidth is the length of each array for a row of so many values.
func (k Kind) StateWidth(width int) int {
	if k == RowWiseAdagrad {
		return 1
	}
	return width
}

// MarshalText gives the kind's name.
func (k Kind) MarshalText() ([]byte, error) { return []byte(names[k]), nil }

// UnmarshalText takes a kind's name.
func (k *Kind) UnmarshalText(text []byte) error {
	for *k = range kinds {
		if names[*k] == string(text) {
			return nil
		}
	}
	return core.Errorf(core.ErrInvalid, "there is no optimiser %q", text)
}

// A Rule is an optimiser and its settings. Beta1 is also the momentum. For FTRL, that is l1, WeightDecay is l2, and Epsilon is beta.
type Rule struct {
	Kind                                             Kind
	LearningRate, Beta1, Beta2, Epsilon, WeightDecay float64
}

// Check says what is wrong with the rule.
func (r Rule) Check() error {
	finite := func(x float64) bool { return x >= 0 && x <= math.MaxFloat32 }
	switch {
	case r.Kind >= kinds:
		return core.Errorf(core.ErrInvalid, "%d is not an optimiser", r.Kind)
	case r.Kind == FTRL:
		if !finite(r.LearningRate) || !finite(1/r.LearningRate) || !finite(r.Beta1) || !finite(r.WeightDecay) || !finite(r.Epsilon) {
			return core.Errorf(core.ErrInvalid, "FTRL needs a learning rate above 0, and not %v; l1 %v, l2 %v and beta %v must be finite, and not negative", r.LearningRate, r.Beta1, r.WeightDecay, r.Epsilon)
		}
	case !finite(r.LearningRate) || !finite(r.WeightDecay) || !finite(r.Epsilon):
		return core.Errorf(core.ErrInvalid, "the learning rate %v, the weight decay %v and epsilon %v must be finite, and not negative", r.LearningRate, r.WeightDecay, r.Epsilon)
	case !(r.Beta1 >= 0 && r.Beta1 < 1 && r.Beta2 >= 0 && r.Beta2 < 1):
		return core.Errorf(core.ErrInvalid, "the momentum and the betas must be from 0 to below 1, and not %v and %v", r.Beta1, r.Beta2)
	case r.Kind >= Adagrad && float32(r.Epsilon) == 0:
		return core.Errorf(core.ErrInvalid, "epsilon must be above 0, or a gradient of 0 gives NaN")
	}
	return nil
}

// A Step is a rule with its constants worked out for one step.
type Step struct {
	kind                                      Kind
	rate, beta1, beta2, rest1, rest2, epsilon float32
	decay, scale                              float32
}

// At gives the nth step, from 1. With sparse, Adam is as PyTorch's SparseAdam.
func (r Rule) At(n uint64, sparse bool) Step {
	rate, scale, decay := r.LearningRate, 1.0, r.WeightDecay
	if r.Kind == AdamW {
		decay *= rate
	}
	if r.Kind == Adam || r.Kind == AdamW {
		n := float64(max(n, 1))
		rate, scale = rate/(1-math.Pow(r.Beta1, n)), 1/math.Sqrt(1-math.Pow(r.Beta2, n))
		if sparse && r.Kind == Adam {
			rate, scale = rate/scale, 1
		}
	}
	return Step{
		r.Kind, float32(rate), float32(r.Beta1), float32(r.Beta2), float32(1 - r.Beta1), float32(1 - r.Beta2), float32(r.Epsilon),
		float32(decay), float32(scale),
	}
}

// Floats views bytes as elements.
func Floats(b []byte) []float32 {
	return unsafe.Slice((*float32)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/4)
}

// Finite reports whether no float32 of b is infinite or NaN. It tests two at a time: an exponent of all ones carries into the sign.
func Finite(b []byte) bool {
	const exponents, ones, signs = 0x7f8000007f800000, 0x0080000000800000, 0x8000000080000000
	var carries uint64
	le := binary.LittleEndian
	for ; len(b) >= 32; b = b[32:] {
		carries |= (le.Uint64(b)&exponents + ones) | (le.Uint64(b[8:])&exponents + ones) | (le.Uint64(b[16:])&exponents + ones) | (le.Uint64(b[24:])&exponents + ones)
	}
	for ; len(b) >= 4; b = b[4:] {
		carries |= uint64(le.Uint32(b))&exponents + ones
	}
	return carries&signs == 0
}

func sqrt(x float32) float32 { return float32(math.Sqrt(float64(x))) }

// AddScaled adds a multiple of from to the start of to.
func AddScaled(to, from []float32, factor float32) {
	to = to[:len(from)]
	for i, value := range from {
		to[i] += factor * value
	}
}

// Apply changes values and the kind's state, which are all float32. Except for a row-wise state, they are as long as gradients.
func (s *Step) Apply(values, gradients []byte, state [MaxStates][]byte) {
	grads := Floats(gradients)
	p, first, second := Floats(values)[:len(grads)], Floats(state[0]), Floats(state[1])
	k := *s
	gradient := func(i int) float32 {
		if k.decay == 0 {
			return grads[i]
		}
		return grads[i] + k.decay*p[i]
	}
	switch k.kind {
	case SGD:
		for i := range p {
			p[i] -= k.rate * gradient(i)
		}
	case Momentum:
		for i := range p {
			first[i] = k.beta1*first[i] + gradient(i)
			p[i] -= k.rate * first[i]
		}
	case Adagrad:
		for i := adagradFours(p, first[:len(p)], grads, k.rate, k.decay, k.epsilon); i < len(p); i++ {
			g := gradient(i)
			first[i] += g * g
			p[i] -= k.rate * g / (sqrt(first[i]) + k.epsilon)
		}
	case RowWiseAdagrad: // As in FBGEMM.
		var squares float32
		for i := range p {
			squares += gradient(i) * gradient(i)
		}
		first[0] += squares / float32(len(p))
		rate := k.rate / (sqrt(first[0]) + k.epsilon)
		for i := range p {
			p[i] -= rate * gradient(i)
		}
	case FTRL: // Algorithm 1 of McMahan and others, "Ad Click Prediction: a View from the Trenches".
		for i, g := range grads {
			before := sqrt(second[i])
			second[i] += g * g
			root := sqrt(second[i])
			first[i] += g - (root-before)/k.rate*p[i]
			// A gradient whose square is lost to rounding must not divide by 0.
			z, divisor := first[i], (k.epsilon+root)/k.rate+k.decay
			if p[i] = 0; max(z, -z) > k.beta1 && divisor > 0 {
				p[i] = (float32(math.Copysign(float64(k.beta1), float64(z))) - z) / divisor
			}
		}
	default:
		for i, g := range grads {
			if k.kind == AdamW {
				p[i] *= 1 - k.decay
			} else {
				g = gradient(i)
			}
			first[i] += k.rest1 * (g - first[i])
			second[i] = k.beta2*second[i] + k.rest2*g*g
			p[i] -= k.rate * first[i] / (sqrt(second[i])*k.scale + k.epsilon)
		}
	}
}
