package tokenbucket_test

import (
	"slices"
	"testing"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/internal/storetest"
	tb "github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

func TestARaisedCountMergesAWindowsEntriesIntoSlices(t *testing.T) {
	onFakeTime(t, 10, func(t *testing.T, m *tb.Memory) {
		exact, sliced := storetest.Window("a", 64, 64*time.Second), storetest.Window("a", 65, 64*time.Second)
		var stamp int64
		for _, op := range []tb.Op{exact, exact, sliced} {
			time.Sleep(100 * time.Millisecond)
			stamp = do(t, m, op).Stamp
		}
		if got := m.Ledger(&sliced).Used; !slices.Equal(got, tb.Entries{{Stamp: stamp, Tokens: 3}}) {
			t.Errorf("got %v", got)
		}
	})
}

func TestARefusalByABanWritesNoWindow(t *testing.T) {
	op, now := storetest.Window("a", 3, time.Minute), time.Now().UnixMicro()
	if step := op.StepLedger(tb.Bucket{At: now, BanFor: 1}, tb.Ledger{}, now, true); step.Verdict != tb.Banned || step.Changed {
		t.Errorf("got %+v", step)
	}
}

func TestAReportAndAnUnreportedBanLeaveTheLongerBan(t *testing.T) {
	for _, op := range []tb.Op{storetest.Take("a", "3/h"), storetest.Window("a", 3, time.Hour), storetest.Quota("a", "3/day")} {
		for reported, want := range map[time.Duration]time.Duration{0: time.Minute, time.Hour: time.Hour} {
			onFakeTime(t, 10, func(t *testing.T, m *tb.Memory) {
				do(t, m, tb.Op{Kind: tb.Ban, Key: op.Key, Limit: op.Limit, Ban: time.Minute})
				m.Remember(&op, tb.Report{Result: tb.Result{BanLeft: reported}}, tb.Unreported{Ban: true})
				if got := do(t, m, op).BanLeft; got != want {
					t.Errorf("%v, with %v reported: banned for %v", op.Limit, reported, got)
				}
			})
		}
	}
}

// takeInDoubt takes three tokens of op's window, and returns them as a debt in doubt.
func takeInDoubt(t *testing.T, m *tb.Memory, op tb.Op) (stamp int64, debt tb.Debt) {
	t.Helper()
	op.Cost = 3
	op.Stamp = do(t, m, op).Stamp
	debt.AddDoubt(&op, 3)
	return op.Stamp, debt
}

func TestAViewUsesTheDoubtThatAReportLacks(t *testing.T) {
	onFakeTime(t, 10, func(t *testing.T, m *tb.Memory) {
		op := storetest.Window("a", 10, time.Minute)
		stamp, debt := takeInDoubt(t, m, op)
		report := tb.Report{Ledger: tb.Ledger{Used: tb.Entries{{Stamp: stamp, Tokens: 1}}}}
		if doubtUsed := m.Remember(&op, report, tb.Unreported{Debt: debt}); doubtUsed != 2 || do(t, m, op).Used != 4 {
			t.Errorf("%v in doubt were used, and the view is %v", doubtUsed, m.Ledger(&op))
		}
	})
}

func TestDoubtThatIsAboutToExpireRaisesNoFloor(t *testing.T) {
	for age, floor := range map[time.Duration]float64{58 * time.Second: 3, 59500 * time.Millisecond: 0} {
		onFakeTime(t, 10, func(t *testing.T, m *tb.Memory) {
			op := storetest.Window("a", 10, time.Minute)
			stamp, debt := takeInDoubt(t, m, op)
			time.Sleep(age)
			repay := m.Repayment(op, tb.Unreported{Debt: debt, Lag: time.Second})
			if got := repay.Parts(); !slices.Equal(got, []tb.Part{{Stamp: stamp, Doubt: 3, Floor: floor}}) {
				t.Errorf("after %v: %+v", age, got)
			}
		})
	}
}

func TestUseThatExpiresOnTheWayLetsNoDoubtBeRepaidTwice(t *testing.T) {
	for _, c := range []struct {
		onTheWay time.Duration
		counted  bool // the store has the tokens in doubt already
		want     float64
	}{{0, true, 4}, {0, false, 4}, {100 * time.Millisecond, true, 3}, {100 * time.Millisecond, false, 3}} {
		onFakeTime(t, 10, func(t *testing.T, view *tb.Memory) {
			store, op := tb.NewMemory(10), storetest.Window("a", 10, time.Minute)
			defer store.Close()
			do(t, view, op)
			do(t, store, op)
			time.Sleep(time.Minute - 50*time.Millisecond)
			_, debt := takeInDoubt(t, view, op)
			if c.counted {
				takeInDoubt(t, store, op)
			}
			repay := view.Repayment(op, tb.Unreported{Debt: debt, Lag: time.Second})
			time.Sleep(c.onTheWay)
			if got := do(t, store, repay).Used; got != c.want {
				t.Errorf("%+v: %v used", c, got)
			}
		})
	}
}

func TestDoubtThatWasSentApartLowersTheFloorAndIsNotRepaid(t *testing.T) {
	onFakeTime(t, 10, func(t *testing.T, m *tb.Memory) {
		op := storetest.Window("a", 10, time.Minute)
		_, sent := takeInDoubt(t, m, op)
		time.Sleep(59500 * time.Millisecond)
		stamp, debt := takeInDoubt(t, m, op)
		repay := m.Repayment(op, tb.Unreported{Debt: debt, Sent: sent, Lag: time.Second})
		if got := repay.Parts(); !slices.Equal(got, []tb.Part{{Stamp: stamp, Doubt: 3, Floor: 3}}) {
			t.Errorf("got %+v", got)
		}
	})
}

func TestATokenThatIsInDoubtTwiceLowersTheFloorOnce(t *testing.T) {
	onFakeTime(t, 10, func(t *testing.T, m *tb.Memory) {
		op := storetest.Window("a", 10, time.Minute)
		_, expiring := takeInDoubt(t, m, op)
		time.Sleep(59500 * time.Millisecond)
		stamp, recent := takeInDoubt(t, m, op)
		repay := m.Repayment(op, tb.Unreported{Debt: expiring.Plus(expiring).Plus(recent), Lag: time.Second})
		if got := repay.Parts()[0]; got != (tb.Part{Stamp: stamp, Doubt: 3, Floor: 3}) {
			t.Errorf("got %+v", got)
		}
	})
}
