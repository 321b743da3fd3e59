package redisstore_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/internal/testbed"
	"github.com/caddy-redis-ratelimit/ratelimit/redisstore"
	tb "github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// short is a timeout that tests wait for, and that a busy machine still meets.
const short = 300 * time.Millisecond

func TestAScriptWhoseReplyIsLostRunsOnce(t *testing.T) {
	t.Parallel()
	server := testbed.StartRedis(t)
	direct := open(t, redisstore.Options{URL: server.Addr})
	for name, fault := range map[string]testbed.ReplyFault{
		"hang-up": testbed.HangUp, "silence": testbed.Swallow, "garbage": testbed.Garble, "wrong-type": testbed.WrongType,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			proxy, op := testbed.StartProxy(t, server.Addr), slow(name)
			s := open(t, redisstore.Options{URL: proxy.Addr, Timeout: short})
			s.awaitWorking(op)
			proxy.SetFault(fault)
			if got, err := s.try(op); err == nil || got.Verdict != tb.Unanswered {
				t.Errorf("got %+v, %v", got, err)
			}
			proxy.SetFault(testbed.NoFault)
			s.awaitWorking(op)
			if used := direct.used(op); used != 1 {
				t.Errorf("charged %d times", used)
			}
		})
	}
}

func TestAFlushedScriptHealsUnseen(t *testing.T) {
	t.Parallel()
	server := testbed.StartRedis(t)
	s := open(t, redisstore.Options{URL: server.Addr})
	for range 3 {
		s.do(slow("a"))
		server.Do("script flush")
	}
	if used := s.used(slow("a")); used != 3 {
		t.Errorf("%d used", used)
	}
	s.expectNoOutage()
}

func TestAFrozenServerIsWaitedForThreeTimes(t *testing.T) {
	t.Parallel()
	server := testbed.StartRedis(t)
	s, op := open(t, redisstore.Options{URL: server.Addr, Timeout: short}), slow("a")
	s.awaitWorking(op)
	server.Freeze()
	for i, want := range []error{redisstore.ErrTimeout, redisstore.ErrTimeout, redisstore.ErrTimeout, redisstore.ErrDown, redisstore.ErrDown} {
		if _, err := s.try(op); !errors.Is(err, want) {
			t.Fatalf("request %d: %v, want %v", i, err, want)
		}
	}
	server.Thaw()
	s.awaitWorking(op)
	// One was sent by its caller and one by the node. The third never left the queue.
	if used := s.used(op); used < 1 || used > 2 {
		t.Errorf("%d were charged, want those that were in flight", used)
	}
	testbed.Eventually(t, "the outage and its end are reported", func() bool {
		changes, _ := s.reports()
		return len(changes) == 2 && !changes[0].Up && changes[1].Up
	})
}

func TestHiccupsAreNoOutage(t *testing.T) {
	t.Parallel()
	server := testbed.StartRedis(t)
	s := open(t, redisstore.Options{URL: server.Addr, Timeout: short})
	for round := range 4 {
		s.awaitWorking(slow("a"))
		server.Freeze()
		var callers sync.WaitGroup
		for range 20 {
			callers.Go(func() { _, _ = s.try(slow(fmt.Sprint("round", round))) })
		}
		callers.Wait()
		server.Thaw()
	}
	s.awaitWorking(slow("a"))
	s.expectNoOutage()
}

func TestADecisionThatWasGivenUpIsNotSent(t *testing.T) {
	t.Parallel()
	server := testbed.StartRedis(t)
	s := open(t, redisstore.Options{URL: server.Addr})
	resume := stall(t, server, s)

	gone, cancel := context.WithCancel(t.Context())
	cancel()
	owed := slow("owed")
	owed.Kind = tb.Add
	for range 10 {
		for _, op := range []tb.Op{slow("decided"), owed} {
			if _, err := tb.Do(gone, s, op); !errors.Is(err, context.Canceled) {
				t.Fatal(err)
			}
		}
	}
	resume()
	if decided, owed := s.used(slow("decided")), s.used(owed); decided != 0 || owed != 10 {
		t.Errorf("%d takes and %d adds were sent", decided, owed)
	}
	s.expectNoOutage() // callers that leave say nothing about health
}

func TestAFullQueueAnswersAtOnce(t *testing.T) {
	t.Parallel()
	server := testbed.StartRedis(t)
	s := open(t, redisstore.Options{URL: server.Addr})
	defer stall(t, server, s)()
	gone, cancel := context.WithCancel(t.Context())
	cancel()
	op := slow("a")
	op.Kind = tb.Peek
	for range 20_000 {
		if _, err := tb.Do(gone, s, op); errors.Is(err, redisstore.ErrBusy) {
			return
		}
	}
	t.Error("the queue has no bound")
}

func TestOverloadIsNoOutage(t *testing.T) {
	t.Parallel()
	proxy := testbed.StartProxy(t, testbed.StartRedis(t).Addr)
	s := open(t, redisstore.Options{URL: proxy.Addr, Timeout: time.Second})
	s.do(slow("warm"))
	proxy.SetLatency(100 * time.Millisecond)
	s.do(slow("warm"))

	// Each request is a whole batch, so these need three times the timeout.
	ops := slices.Repeat([]tb.Op{slow("a")}, redisstore.MaxOps)
	var answered, busy atomic.Int64
	var callers sync.WaitGroup
	for range 30 {
		callers.Go(func() {
			if err := s.Apply(t.Context(), ops, make([]tb.Result, len(ops))); err == nil {
				answered.Add(1)
			} else if errors.Is(err, redisstore.ErrBusy) {
				busy.Add(1)
			}
		})
	}
	if callers.Wait(); answered.Load() < 2 || busy.Load() < 15 {
		t.Errorf("%d answered, and %d turned away at once", answered.Load(), busy.Load())
	}
	s.expectNoOutage()
}

func TestAServerThatCannotWriteIsDownUntilItCan(t *testing.T) {
	t.Parallel()
	for cause, commands := range map[string][2]string{
		"OOM":      {"config set maxmemory 1", "config set maxmemory 0"},
		"READONLY": {"replicaof 127.0.0.1 " + testbed.Port(testbed.FreeAddr(t)), "replicaof no one"},
	} {
		t.Run(cause, func(t *testing.T) {
			t.Parallel()
			server := testbed.StartRedis(t)
			s, op := open(t, redisstore.Options{URL: server.Addr}), slow("a")
			s.do(op)
			s.do(tb.Op{Kind: tb.Acquire, Key: op.Key, Slots: 1}) // from now on the probe tries slots too
			server.Do(commands[0])
			if _, err := s.try(op); err == nil {
				t.Fatal("no error")
			}
			runs := func() int { return server.Calls("evalsha") }
			before := runs()
			testbed.Eventually(t, "it was probed", func() bool { return runs() >= before+3 })
			if changes, _ := s.reports(); len(changes) != 1 || !strings.Contains(changes[0].LastProblem.Cause, cause) || s.Up(op.Key.ID) {
				t.Errorf("reports: %+v", changes)
			}
			server.Do(commands[1])
			s.awaitWorking(op)
			if used := s.used(op); used != 1 {
				t.Errorf("%d used", used)
			}
		})
	}
}

func TestAServerSlowerThanTheTimeoutStaysDown(t *testing.T) {
	t.Parallel()
	server := testbed.StartRedis(t)
	proxy := testbed.StartProxy(t, server.Addr)
	s := open(t, redisstore.Options{URL: proxy.Addr, Timeout: 50 * time.Millisecond})
	proxy.SetLatency(80 * time.Millisecond)
	testbed.Eventually(t, "it was probed a few times", func() bool {
		if _, err := s.try(slow("a")); err == nil {
			t.Fatal("an answer in time")
		}
		return server.Calls("hello") >= 4
	})
	if changes, _ := s.reports(); len(changes) != 1 {
		t.Errorf("it came and went: %+v", changes)
	}
}

func TestAHandshakeMayTakeLongerThanTheTimeout(t *testing.T) {
	t.Parallel()
	proxy := testbed.StartProxy(t, testbed.StartRedis(t).Addr)
	proxy.SetLatency(short / 2) // for each of HELLO, SELECT, EVALSHA and EVAL
	s := open(t, redisstore.Options{URL: "redis://" + proxy.Addr + "/1", Timeout: short})
	s.awaitWorking(slow("a"))
	if got := s.do(slow("a")); got.Used != 1 {
		t.Errorf("got %+v", got)
	}
}

func TestAnIdleStoreStaysConnectedAndNoticesAnOutage(t *testing.T) {
	t.Parallel()
	server := testbed.StartRedis(t)
	s := open(t, redisstore.Options{URL: server.Addr})
	s.UseHeartbeat(20 * time.Millisecond)
	s.do(slow("a"))
	server.Do("client kill type normal")
	testbed.Eventually(t, "it has connected again", func() bool { return server.Info("connected_clients:") == 2 })
	s.expectNoOutage()
	server.Kill()
	testbed.Eventually(t, "the node is down", func() bool { return !s.Nodes()[0].Up })
}

func TestAClosedStoreSaysSo(t *testing.T) {
	t.Parallel()
	server := testbed.StartRedis(t)
	for _, used := range []bool{true, false} {
		s := open(t, redisstore.Options{URL: server.Addr})
		if used {
			s.do(slow("a"))
		}
		s.Close()
		if _, err := s.try(slow("a")); !errors.Is(err, redisstore.ErrClosed) {
			t.Errorf("got %v", err)
		}
	}
	testbed.Eventually(t, "only the test is connected", func() bool { return server.Info("connected_clients:") == 1 })
}
