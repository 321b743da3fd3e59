package limiter

import (
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/internal/testbed"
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

func turnAway(c *simCall) { c.report(tb.NotSent, nil, redisstore.ErrBusy) }

// script is simulate, with a zone on a scripted network.
func script(t *testing.T, p Policy, test func(t *testing.T, s *server, n *scripted, z *Zone)) {
	t.Helper()
	simulate(t, func(t *testing.T, s *server, n *network, _ *Limiter) {
		store := &scripted{network: n}
		test(t, s, store, newZone(t, open(t, store), p))
	})
}

func TestAResetVoidsWhatCouldNotBeSentAheadOfIt(t *testing.T) {
	script(t, Policy{Name: "a", Limit: limit("10/d"), Ban: time.Hour}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		n.set(down)
		admitted(t, z, 11)
		n.on(tb.Repay, turnAway)
		n.set(fair)
		_, err := z.Reset(z.ID(alice), tb.Limit{})
		testbed.Check(t, err)
		n.off(tb.Repay)
		time.Sleep(time.Second)
		expect(t, z.Allow(t.Context(), alice), NoObjection, FromRedis, 9)
	})
}

func TestAClientIsNotRefusedForARefundThatWasNotSent(t *testing.T) {
	script(t, Policy{Name: "a", Limit: limit("1/d")}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		n.on(tb.Repay, turnAway)
		r, _ := begin(t.Context(), z)
		r.SetCost(z, 0)
		r.Finish()
		expect(t, z.Allow(t.Context(), alice), NoObjection, FromFallback, 0)
	})
}

func TestAClientIsNotRefusedForAReleaseThatIsOverdue(t *testing.T) {
	script(t, Policy{Name: "a", MaxConcurrent: 1}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		n.delayNext(tb.Release)
		expect(t, z.Allow(t.Context(), alice), NoObjection, FromRedis, 0)
		if d := z.Allow(t.Context(), alice); !d.OK {
			t.Errorf("got %+v", d)
		}
	})
}

func TestAPermitThatIsGrantedAfterItsReleaseRefusesNobodyAndIsFreed(t *testing.T) {
	script(t, Policy{Name: "a", MaxConcurrent: 1}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		grant := n.delayNext(tb.CheckBan) // which comes before the Acquire
		expect(t, z.Allow(t.Context(), alice), NoObjection, FromFallback, 0)
		time.Sleep(time.Second)

		n.on(tb.Release, func(c *simCall) { time.AfterFunc(simTimeout/2, func() { n.answer(c) }) })
		grant()
		time.Sleep(time.Millisecond)
		if d := z.Allow(t.Context(), alice); !d.OK {
			t.Errorf("got %+v", d)
		}
		time.Sleep(time.Second)
		if state, err := z.Inspect(z.ID(alice), tb.Limit{}); err != nil || state.InFlight != 0 {
			t.Errorf("got %+v, %v", state, err)
		}
	})
}

// The report can come between the fallback's decision and the start of the lease.
func TestALateReportOnAPermitWithNoLeaseYetOwesNothing(t *testing.T) {
	simulate(t, func(t *testing.T, _ *server, _ *network, l *Limiter) {
		q := question{zone: newZone(t, l, Policy{Name: "a", MaxConcurrent: 1}), op: tb.Op{Kind: tb.Acquire}, overdue: true, abandoned: true}
		ex := &exchange{outbox: l.outbox, questions: []question{q}}
		ex.Receive(0, tb.Report{Fate: tb.Answered, Result: tb.Result{Verdict: tb.Granted}})
		if stats := l.Stats(); stats.Outbox != 0 {
			t.Errorf("got %+v", stats)
		}
	})
}

func TestLiftingABanIsTriedAgainOnceARound(t *testing.T) {
	script(t, Policy{Name: "a", Limit: limit("1/d"), Ban: time.Hour, Fallback: FallbackDeny}, func(t *testing.T, s *server, n *scripted, z *Zone) {
		admitted(t, z, 1)
		startBan := n.delayNext(tb.Take)
		expect(t, z.Allow(t.Context(), alice), Unavailable, FromFallback, 0)
		var tries atomic.Int64
		n.on(tb.Ban, func(c *simCall) {
			if tries.Add(1) == 5 {
				n.off(tb.Ban)
			}
			turnAway(c)
		})
		startBan()
		time.Sleep(2*roundEvery + roundEvery/2)
		if tries.Load() != 3 || s.state(z, alice).BanLeft == 0 {
			t.Errorf("after two rounds and %d tries: %+v", tries.Load(), s.state(z, alice))
		}
		time.Sleep(time.Second)
		if state := s.state(z, alice); state.BanLeft != 0 || z.limiter.Stats().Outbox != 0 {
			t.Errorf("in the end: %+v, and %+v", state, z.limiter.Stats())
		}
	})
}

func TestARefusedRequestLeavesNoDoubt(t *testing.T) {
	script(t, Policy{Name: "a", Limit: limit("10/d")}, func(t *testing.T, _ *server, n *scripted, z *Zone) {
		deny := newZone(t, z.limiter, Policy{Name: "deny", Limit: limit("10/d"), Fallback: FallbackDeny})
		admitted(t, z, 3)
		n.on(tb.Take, func(c *simCall) { c.report(tb.Unknown, nil, errLost) })
		expect(t, decide(t, z, deny)[0], NoObjection, FromFallback, 7)
		if stats := z.limiter.Stats(); stats.Outbox != 0 {
			t.Errorf("got %+v", stats)
		}
	})
}
