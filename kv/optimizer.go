package kv

import (
	"context"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
)

// An Optimizer says how servers apply gradients, by the formulas of PyTorch. Make one with [SGD], [Adagrad],
// [RowWiseAdagrad], [Adam], [AdamW] or [FTRL]. It travels with each call, so its settings may change from one to the next.
//
// Servers keep its state beside the values. A key keeps the state of one kind, and refuses another,
// except SGD without momentum, which has none.
type Optimizer struct {
	LearningRate float64
	WeightDecay  float64 // times the values is added to the gradient
	Momentum     float64 // of SGD
	Beta1, Beta2 float64 // of Adam
	Epsilon      float64 // of Adagrad and Adam
	L1, L2, Beta float64 // of FTRL

	kind optimize.Kind
}

// SGD has no momentum unless that is set.
func SGD(learningRate float64) Optimizer { return Optimizer{LearningRate: learningRate} }

// Adagrad has PyTorch's defaults.
func Adagrad(learningRate float64) Optimizer {
	return Optimizer{LearningRate: learningRate, Epsilon: 1e-10, kind: optimize.Adagrad}
}

// Adam has PyTorch's defaults. On a table it is PyTorch's SparseAdam.
func Adam(learningRate float64) Optimizer {
	return Optimizer{LearningRate: learningRate, Beta1: 0.9, Beta2: 0.999, Epsilon: 1e-8, kind: optimize.Adam}
}

// AdamW has PyTorch's defaults. Its weight decay shrinks the values, and is not added to the gradient.
func AdamW(learningRate float64) Optimizer {
	return Optimizer{LearningRate: learningRate, WeightDecay: 0.01, Beta1: 0.9, Beta2: 0.999, Epsilon: 1e-8, kind: optimize.AdamW}
}

// RowWiseAdagrad is for tables. It keeps one sum for each row, of the means of its squared gradients.
func RowWiseAdagrad(learningRate float64) Optimizer {
	return Optimizer{LearningRate: learningRate, Epsilon: 1e-10, kind: optimize.RowWiseAdagrad}
}

// FTRL is FTRL-Proximal as McMahan and others give it, whose alpha is the learning rate. Its Beta is 1.
func FTRL(learningRate float64) Optimizer {
	return Optimizer{LearningRate: learningRate, Beta: 1, kind: optimize.FTRL}
}

func (o Optimizer) rule() (optimize.Rule, error) {
	r := optimize.Rule{Kind: o.kind, LearningRate: o.LearningRate, Beta1: o.Beta1, Beta2: o.Beta2, Epsilon: o.Epsilon, WeightDecay: o.WeightDecay}
	switch ftrl := o.kind == optimize.FTRL; {
	case ftrl && o.WeightDecay != 0 || !ftrl && (o.L1 != 0 || o.L2 != 0 || o.Beta != 0):
		return r, core.Errorf(core.ErrInvalid, "only FTRL has l1, l2 and beta, and it has no weight decay")
	case ftrl:
		r.Beta1, r.WeightDecay, r.Epsilon = o.L1, o.L2, o.Beta
	}
	if o.Momentum != 0 {
		if o.kind != optimize.SGD {
			return r, core.Errorf(core.ErrInvalid, "only SGD has a momentum")
		}
		r.Kind, r.Beta1 = optimize.Momentum, o.Momentum
	}
	return r, r.Check()
}

// Step is [Client.StartStep] and then Wait.
func (c *Client) Step(ctx context.Context, o Optimizer, gradients ...Tensor) error {
	h, err := c.StartStep(ctx, o, gradients...)
	return async.Finish(ctx, h, err)
}

// StartStep is [Client.StartPush] for gradients, which the servers apply to the stored keys. All are float32.
func (c *Client) StartStep(ctx context.Context, o Optimizer, gradients ...Tensor) (Handle, error) {
	scope, h := c.scope(), Handle{}
	rule, err := o.rule()
	if err == nil {
		h, err = c.client.StartStep(ctx, scope, rule, gradients)
	}
	return h, wrote(scope, err)
}
