package sim

import "time"

// A Process is one run of a program. Its events wait while it is paused, and never happen once it has crashed.
type Process struct {
	Name string

	world   *World
	crashed bool
	pauses  int
	delayed []func()
}

// NewProcess starts a process.
func (w *World) NewProcess(name string) *Process { return &Process{Name: name, world: w} }

// Alive is true until the process crashes.
func (p *Process) Alive() bool { return !p.crashed }

// Crash ends the process for good. A restart is a new process.
func (p *Process) Crash() {
	p.world.Logf("%s crashes", p.Name)
	p.crashed = true
}

// Pause stops the process for d, as SIGSTOP would. Its events then run in their order.
func (p *Process) Pause(d time.Duration) {
	p.world.Logf("%s is paused for %v", p.Name, d)
	p.pauses++
	p.world.After(d, func() {
		p.pauses--
		delayed := p.delayed
		p.delayed = nil
		for _, f := range delayed {
			p.run(f)
		}
	})
}

// After calls f in the process once d has passed.
func (p *Process) After(d time.Duration, f func()) { p.world.After(d, func() { p.run(f) }) }

func (p *Process) run(f func()) {
	switch {
	case p.crashed:
	case p.pauses > 0:
		p.delayed = append(p.delayed, f)
	default:
		f()
	}
}

// A Pipe is one direction of a connection. It delivers in order, each time after a random delay.
type Pipe struct {
	to       *Process
	maxDelay time.Duration
	last     time.Duration // when the last delivery is due
	cut      bool
}

// NewPipe returns a pipe to a process, with delays of up to maxDelay.
func NewPipe(to *Process, maxDelay time.Duration) *Pipe { return &Pipe{to: to, maxDelay: maxDelay} }

// Send calls deliver in the receiving process, unless the pipe is cut first.
func (p *Pipe) Send(deliver func()) {
	w := p.to.world
	p.last = max(p.last, w.now+w.Between(0, p.maxDelay))
	p.to.After(p.last-w.now, func() {
		if !p.cut {
			deliver()
		}
	})
}

// Cut loses what is in the pipe, and all that is sent later.
func (p *Pipe) Cut() { p.cut = true }
