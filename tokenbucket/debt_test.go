package tokenbucket

import (
	"fmt"
	"testing"
	"time"
)

// A debtStep is a change to a debt, and what it should leave.
type debtStep struct {
	name   string
	from   Debt
	change func(*Debt)
	want   Debt
}

func checkDebtSteps(t *testing.T, steps []debtStep) {
	t.Helper()
	describe := func(d Debt) string { return fmt.Sprint(d.tokens, d.doubt, d.dated) }
	for _, step := range steps {
		got, before := step.from, describe(step.from)
		step.change(&got)
		if describe(got) != describe(step.want) {
			t.Errorf("%s: got %s, want %s", step.name, describe(got), describe(step.want))
		}
		if describe(step.from) != before {
			t.Errorf("%s: a copy of the debt has changed too", step.name)
		}
	}
}

func sums(tokens, doubt float64) Debt { return Debt{tokens: tokens, doubt: doubt} }

func withDates(tokens, doubt Entries) Debt { return Debt{dated: &datedDebt{tokens, doubt}} }

func TestABucketsDebt(t *testing.T) {
	limit, _ := NewLimit(10, time.Second, 10)
	op := &Op{Limit: limit}
	checkDebtSteps(t, []debtStep{
		{"use is capped", sums(15, 0), func(d *Debt) { d.Add(op, 15) }, sums(20, 0)},
		{"a refund is capped", sums(-15, 0), func(d *Debt) { d.Add(op, -15) }, sums(-20, 0)},
		{"doubt is capped", sums(0, 15), func(d *Debt) { d.AddDoubt(op, 15) }, sums(0, 20)},
		{"doubt is never negative", sums(0, 1), func(d *Debt) { d.AddDoubt(op, -3) }, Debt{}},

		{"a late refund doubts what has refilled", sums(0, 1), func(d *Debt) { d.Refund(op, 5, 300*time.Millisecond) }, sums(-5, 3)},
		{"and no more than it gives back", sums(0, 1), func(d *Debt) { d.Refund(op, 5, time.Hour) }, sums(-5, 6)},
		{"and lowers no doubt", sums(0, 4), func(d *Debt) { d.Refund(op, 5, 0) }, sums(-5, 4)},

		{"doubt is kept for the tokens taken", sums(0, 1), func(d *Debt) { d.KeepDoubt(op, 2, sums(9, 3)) }, sums(0, 3)},
		{"and no more than is in flight", sums(0, 1), func(d *Debt) { d.KeepDoubt(op, 5, sums(9, 3)) }, sums(0, 4)},

		{"what refills comes into doubt", sums(5, 1), func(d *Debt) { d.Refill(limit, 200*time.Millisecond) }, sums(3, 3)},
		{"and no more than was owed", sums(5, 1), func(d *Debt) { d.Refill(limit, time.Hour) }, sums(0, 6)},
		{"time never runs back", sums(5, 1), func(d *Debt) { d.Refill(limit, -time.Second) }, sums(5, 1)},
		{"a refund lapses", sums(-5, 1), func(d *Debt) { d.Refill(limit, 200*time.Millisecond) }, sums(-3, 1)},
		{"and becomes no charge", sums(-5, 1), func(d *Debt) { d.Refill(limit, time.Hour) }, sums(0, 1)},

		{"an unknown fate leaves only doubt", sums(5, 1), func(d *Debt) { *d = d.InDoubt() }, sums(0, 6)},
		{"a refund is never repeated", sums(-5, 1), func(d *Debt) { *d = d.InDoubt() }, Debt{}},
		{"debts add up", sums(5, 1), func(d *Debt) { *d = d.Plus(sums(-2, 3)) }, sums(3, 4)},
		{"a part comes off", sums(5, 4), func(d *Debt) { *d = d.Minus(sums(2, 3)) }, sums(3, 1)},
		{"and leaves no negative doubt", sums(5, 1), func(d *Debt) { *d = d.Minus(sums(5, 3)) }, Debt{}},

		{"doubt goes once the view is no more than the debt", sums(2, 3), func(d *Debt) { d.DropNeedless(limit, Result{Used: 2}) }, sums(2, 0)},
		{"or is empty", sums(-2, 3), func(d *Debt) { d.DropNeedless(limit, Result{}) }, sums(-2, 0)},
		{"and stays until then", sums(2, 3), func(d *Debt) { d.DropNeedless(limit, Result{Used: 3}) }, sums(2, 3)},
	})
}

func TestADatedDebt(t *testing.T) {
	window, _ := NewWindow(10, 6400*time.Microsecond) // in slices of 100
	quota, _ := NewQuota(10, Day, nil)
	at := func(limit Limit, stamp int64) *Op { return &Op{Limit: limit, Stamp: stamp} }
	owed := withDates(Entries{{5, 1}, {6, 2}}, Entries{{5, 3}, {7, 4}})
	checkDebtSteps(t, []debtStep{
		{"use has its date", owed, func(d *Debt) { d.Add(at(window, 6), 1) }, withDates(Entries{{5, 1}, {6, 3}}, owed.dated.doubt)},
		{"so has doubt", Debt{}, func(d *Debt) { d.AddDoubt(at(window, 6), 2) }, withDates(nil, Entries{{6, 2}})},
		{"which is never negative", owed, func(d *Debt) { d.AddDoubt(at(window, 5), -9) }, withDates(owed.dated.tokens, Entries{{7, 4}})},
		{"a refund cancels use, and raises no doubt", withDates(Entries{{5, 1}}, nil), func(d *Debt) { d.Refund(at(window, 5), 1, time.Hour) }, Debt{}},
		{"no tokens change nothing", owed, func(d *Debt) { d.Add(at(quota, 99), 0) }, owed},

		{"a quota keeps the period before", owed, func(d *Debt) { d.Add(at(quota, 7), 1) }, withDates(Entries{{6, 2}, {7, 1}}, Entries{{7, 4}})},
		{"a window keeps a slice more than its length", owed, func(d *Debt) { d.DropNeedless(window, Result{Standing: Standing{Stamp: 6506}}) }, withDates(Entries{{6, 2}}, Entries{{7, 4}})},
		{"doubt expires by itself", withDates(nil, Entries{{5, 1}}), func(d *Debt) { d.DropNeedless(quota, Result{Standing: Standing{Stamp: 7}}) }, Debt{}},
		{"and so does use", withDates(Entries{{5, 1}}, nil), func(d *Debt) { d.DropNeedless(quota, Result{Standing: Standing{Stamp: 7}}) }, Debt{}},

		{"all doubt in flight is kept after a take", Debt{}, func(d *Debt) { d.KeepDoubt(at(window, 9), 1, owed) }, withDates(nil, owed.dated.doubt)},
		{"and none without one", Debt{}, func(d *Debt) { d.KeepDoubt(at(window, 9), 0, owed) }, Debt{}},
		{"an unknown fate leaves only doubt", owed, func(d *Debt) { *d = d.InDoubt() }, withDates(nil, Entries{{5, 4}, {6, 2}, {7, 4}})},
		{"a refund is never repeated", withDates(Entries{{5, -1}}, nil), func(d *Debt) { *d = d.InDoubt() }, Debt{}},
		{"a debt less itself is none", owed, func(d *Debt) { *d = d.Minus(owed) }, Debt{}},
	})
}

func TestWhatADebtCanDo(t *testing.T) {
	limit, _ := NewLimit(1, time.Second, 10)
	for i, c := range []struct {
		debt             Debt
		refunds, charges bool
		doubt, share     float64
	}{
		{Debt{}, false, false, 0, 0},
		{sums(2, 0), false, true, 0, 0.2},
		{sums(0, 3), false, true, 3, 0.3},
		{sums(-3, 3), true, false, 3, 0},
		{withDates(Entries{{5, 2}}, nil), false, true, 0, 0.2},
		{withDates(nil, Entries{{5, 3}}), false, true, 3, 0.3},
		{withDates(Entries{{5, -2}}, nil), true, false, 0, -0.2},
	} {
		if d := c.debt; d.IsRefund() != c.refunds || d.MayCharge() != c.charges || d.Doubt() != c.doubt || d.Share(limit) != c.share {
			t.Errorf("row %d: refunds %v, charges %v, doubt %v, share %v", i, d.IsRefund(), d.MayCharge(), d.Doubt(), d.Share(limit))
		}
	}
}

func TestALongDebtOfAWindowGoesBySlices(t *testing.T) {
	window, _ := NewWindow(1000, 64*time.Millisecond) // in slices of 1000
	var d Debt
	for stamp := int64(1); stamp <= 500; stamp++ {
		if op := (&Op{Limit: window, Stamp: stamp}); stamp%2 == 0 {
			d.Add(op, 1)
		} else {
			d.AddDoubt(op, 1)
		}
	}
	d.Add(&Op{Limit: window, Stamp: 2}, -1) // a refund keeps its date, to meet the use that it undoes
	tokens, doubt := d.dated.tokens, d.dated.doubt
	if len(tokens) != 64 || tokens[0].Stamp != 4 || tokens[63] != (Entry{1000, 186}) || len(doubt) != 66 || doubt[65] != (Entry{1000, 185}) {
		t.Errorf("got %v, and in doubt %v", tokens, doubt)
	}
}
