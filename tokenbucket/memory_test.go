package tokenbucket_test

import (
	"encoding/binary"
	"fmt"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/internal/storetest"
	tb "github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

func TestMemoryKeepsTheContract(t *testing.T) {
	storetest.Run(t, func(t *testing.T, clock *storetest.Clock) tb.Store {
		m := tb.NewMemoryAt(1000, clock.Now)
		t.Cleanup(m.Close)
		return m
	})
}

// onFakeTime runs test with a store whose clock and sweeper follow time.Sleep.
func onFakeTime(t *testing.T, maxKeys int, test func(*testing.T, *tb.Memory)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		m := tb.NewMemory(maxKeys)
		defer m.Close()
		test(t, m)
	})
}

func do(t testing.TB, m *tb.Memory, op tb.Op) tb.Result {
	t.Helper()
	result, err := tb.Do(t.Context(), m, op)
	if err != nil {
		t.Fatal(err)
	}
	return result
}

// spray applies op to n keys of its zone.
func spray(t testing.TB, m *tb.Memory, op tb.Op, n int) {
	t.Helper()
	for i := range uint64(n) {
		binary.LittleEndian.PutUint64(op.Key.ID[:], i)
		do(t, m, op)
	}
}

func TestASprayOfKeysFreesNoDrainedOrBannedBucket(t *testing.T) {
	for _, maxKeys := range []int{10, 1000} {
		onFakeTime(t, maxKeys, func(t *testing.T, m *tb.Memory) {
			drained, banned := storetest.Take("drained", "100/h"), storetest.Take("banned", "1/s")
			drained.Cost, banned.Ban = 100, 2*time.Second // the ban is the first to expire
			for _, op := range []tb.Op{drained, banned, banned} {
				do(t, m, op)
			}
			spray(t, m, storetest.Take("spray", "100/h"), 20_000)

			if m.Len() != maxKeys || m.Evicted() != uint64(20_002-maxKeys) {
				t.Errorf("%d held and %d evicted, at most %d keys", m.Len(), m.Evicted(), maxKeys)
			}
			if a, b := do(t, m, drained).Verdict, do(t, m, banned).Verdict; a != tb.TooEarly || b != tb.Banned {
				t.Errorf("the drained key is %v and the banned one %v", a, b)
			}
		})
	}
}

func TestASprayInOneZoneFreesNoKeyOfAnother(t *testing.T) {
	for _, sprayed := range []string{"10/h", "1/d"} {
		onFakeTime(t, 1000, func(t *testing.T, m *tb.Memory) {
			quick, granted := storetest.Take("quick", "100/m"), 0
			for round := range 40 {
				for range 100 {
					if do(t, m, quick).Verdict == tb.Granted {
						granted++
					}
				}
				op := storetest.Take("spray", sprayed)
				op.Key.ID[11] = byte(round)
				spray(t, m, op, 1000)
				time.Sleep(200 * time.Millisecond)
			}
			if granted != 113 || m.Evicted() < 39_000 {
				t.Errorf("beside %s, %d granted, with %d evictions", sprayed, granted, m.Evicted())
			}
		})
	}
}

func TestBucketsGoWhenFullAndNoSooner(t *testing.T) {
	onFakeTime(t, 10_000, func(t *testing.T, m *tb.Memory) {
		spray(t, m, storetest.Take("quick", "1/s"), 3000)
		spray(t, m, storetest.Take("slow", "1/m"), 500)
		banned := storetest.Take("banned", "1/s")
		banned.Kind, banned.Ban = tb.Ban, 2*time.Minute
		do(t, m, banned)

		for _, step := range []struct {
			sleep time.Duration
			held  int
		}{{0, 3501}, {59 * time.Second, 501}, {7 * time.Second, 1}, {time.Minute, 0}} {
			time.Sleep(step.sleep)
			if m.Len() != step.held {
				t.Fatalf("%d held, want %d", m.Len(), step.held)
			}
		}
		if m.Evicted() != 0 {
			t.Errorf("%d expired buckets count as evicted", m.Evicted())
		}
	})
}

func TestMisuseNeverLiftsTheLimit(t *testing.T) {
	onFakeTime(t, 0, func(t *testing.T, m *tb.Memory) {
		op := storetest.Take("a", "1/h")
		if err := m.Apply(t.Context(), []tb.Op{op, op}, make([]tb.Result, 1)); err == nil {
			t.Error("no error for too few results")
		}
		do(t, m, op)
		spray(t, m, storetest.Take("spray", "1/d"), 1000)
		if got := do(t, m, op); got.Verdict != tb.TooEarly {
			t.Errorf("with no bound given: %+v", got)
		}
	})
}

func TestALoweredBoundIsReached(t *testing.T) {
	onFakeTime(t, 1000, func(t *testing.T, m *tb.Memory) {
		spray(t, m, storetest.Take("a", "1/h"), 1000)
		m.SetMaxKeys(10)
		time.Sleep(time.Second)
		if m.Len() != 10 {
			t.Fatalf("%d held", m.Len())
		}
	})
}

func TestRecall(t *testing.T) {
	onFakeTime(t, 10, func(t *testing.T, m *tb.Memory) {
		op := storetest.Take("a", "10/h")
		expect := func(op tb.Op, want bool, why string) {
			t.Helper()
			if got := m.Recall([]tb.Op{op}, make([]tb.Result, 1)); got != want {
				t.Errorf("%s: refused is %v", why, got)
			}
		}
		expect(op, false, "nothing known")
		m.Remember(&op, tb.Report{Result: tb.Result{Used: 8}}, tb.Unreported{})
		expect(op, false, "tokens left")

		op.Cost = 3
		expect(op, true, "too few for this cost")
		raised, banning, trial := op, op, op
		raised.Limit, banning.Ban, trial.DryRun = storetest.Take("a", "20/h").Limit, time.Minute, true
		expect(raised, false, "enough under this limit")
		expect(banning, false, "a ban must start in the remote store")
		expect(trial, false, "a dry run")

		time.Sleep(900 * time.Millisecond)
		expect(op, false, "one request goes to ask again")
		expect(op, true, "the others need not")
		time.Sleep(100 * time.Millisecond)
		expect(op, false, "a second old")

		m.Remember(&op, tb.Report{Result: tb.Result{BanLeft: time.Minute}}, tb.Unreported{})
		expect(banning, true, "banned already")
		m.Remember(&op, tb.Report{Result: tb.Result{Used: 6}}, tb.Unreported{})
		if got := do(t, m, op); got.Used != 9 {
			t.Errorf("a local decision did not carry on from the report: %+v", got)
		}
		expect(op, false, "the remote store has not said so")
	})
}

func TestAReportDatesFromWhenItWasAsked(t *testing.T) {
	onFakeTime(t, 10, func(t *testing.T, m *tb.Memory) {
		op := storetest.Take("a", "10/s burst 1")
		m.Remember(&op, tb.Report{Result: tb.Result{Used: 1}, Age: 20 * time.Millisecond}, tb.Unreported{})
		time.Sleep(80 * time.Millisecond)
		if m.Recall([]tb.Op{op}, make([]tb.Result, 1)) {
			t.Error("refused a client that keeps to the rate")
		}
	})
}

// BenchmarkMemoryHeap reports the heap that a bucket takes, and what is left once all have expired.
func BenchmarkMemoryHeap(b *testing.B) {
	const keys = 1_000_000
	heap := func() float64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc)
	}
	for b.Loop() {
		clock, before := storetest.NewClock(), heap()
		m := tb.NewMemoryAt(keys, clock.Now)
		spray(b, m, storetest.Take("a", "1000000/h"), keys)
		b.ReportMetric((heap()-before)/keys, "B/bucket")
		clock.Pass(time.Hour)
		for m.Len() > 0 {
			time.Sleep(100 * time.Millisecond)
		}
		b.ReportMetric((heap()-before)/keys, "B/expired")
		m.Close()
	}
}

// BenchmarkPermitRefusal compares a refusal with 10,000 permits held to one with 10.
func BenchmarkPermitRefusal(b *testing.B) {
	m := tb.NewMemory(0)
	defer m.Close()
	var took [2]time.Duration
	for b.Loop() {
		for i, permits := range []int{10, 10_000} {
			op := tb.Op{Kind: tb.Acquire, Key: storetest.Key(fmt.Sprint(permits)), Permits: permits}
			for op.Holder = 1; op.Holder <= uint64(permits); op.Holder++ {
				do(b, m, op)
			}
			started := time.Now()
			for range 10_000 {
				if do(b, m, op).Verdict != tb.NoPermit {
					b.Fatal("not refused")
				}
			}
			took[i] += time.Since(started)
		}
	}
	b.ReportMetric(float64(took[1])/float64(took[0]), "ratio")
}
