package limiter

import (
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/redisstore"
	tb "github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// A scripted is a network on which a test decides the fate of some calls.
type scripted struct {
	*network
	rules sync.Map // from the tb.Kind of a call's first op to a func(*simCall)
}

// on gives calls that start with this kind of op to rule, until off.
func (n *scripted) on(kind tb.Kind, rule func(*simCall)) { n.rules.Store(kind, rule) }
func (n *scripted) off(kind tb.Kind)                     { n.rules.Delete(kind) }

func (n *scripted) Send(ops []tb.Op, receiver tb.Receiver) {
	rule, found := n.rules.Load(ops[0].Kind)
	if !found {
		n.network.Send(ops, receiver)
		return
	}
	c := newSimCall(receiver, 0)
	c.ops = slices.Clone(ops)
	rule.(func(*simCall))(c)
}

// answer runs a call, and reports its results.
func (n *scripted) answer(c *simCall) {
	var results []tb.Result
	c.ran = time.Now()
	results, c.ledgers = n.server.runWithLedgers(c.ops)
	c.report(tb.Answered, results, nil)
}

// delayNext makes the next call of this kind overdue at once. It runs when run is called.
func (n *scripted) delayNext(kind tb.Kind) (run func()) {
	delayed := make(chan *simCall, 1)
	n.on(kind, func(c *simCall) {
		n.off(kind)
		delayed <- c
		c.overdue()
	})
	return func() { n.answer(<-delayed) }
}

// stallNext holds back the next call of this kind, as a process that is short of CPU does: it
// does not become overdue. run runs it.
func (n *scripted) stallNext(kind tb.Kind) (run func()) {
	stalled := make(chan *simCall, 1)
	n.on(kind, func(c *simCall) {
		n.off(kind)
		stalled <- c
	})
	return func() { n.answer(<-stalled) }
}

// loseNext runs the next take, and loses its answer. Then it calls meanwhile, before the request can go on.
func (n *scripted) loseNext(meanwhile func()) {
	n.on(tb.Take, func(c *simCall) {
		n.off(tb.Take)
		n.server.run(c.ops)
		c.report(tb.Unknown, nil, errLost)
		meanwhile()
	})
}

func turnAway(c *simCall) { c.report(tb.NotSent, nil, redisstore.ErrBusy) }

// script is simulate, with a zone on a scripted network.
func script(t *testing.T, p Policy, test func(t *testing.T, s *server, n *scripted, z *Zone)) {
	t.Helper()
	simulate(t, func(t *testing.T, s *server, n *network, _ *Limiter) {
		store := &scripted{network: n}
		z := newZone(t, open(t, store), p)
		time.Sleep(time.Microsecond) // so that no timeout falls on the instant of the drain's round
		test(t, s, store, z)
	})
}
