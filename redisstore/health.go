package redisstore

import (
	"context"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

const (
	maxStumbles = 3
	probeEvery  = 200 * time.Millisecond

	// probeZone has a character that the plugin's zone names cannot.
	probeZone = "~probe"
)

// Health is the state of one node.
type Health struct {
	Addr  string
	Up    bool
	Since time.Time
	// Replaced says that the node is still down, but has no cluster slots any more.
	Replaced bool
	// LastProblem stays after the node is up again.
	LastProblem Problem
}

func (n *node) health() Health {
	n.mu.Lock()
	defer n.mu.Unlock()
	return Health{Addr: n.addr, Up: !n.down.Load(), Since: n.changed, LastProblem: n.problem}
}

// stumbled counts a timeout or a network error. Calls that were already under
// way at the last one are victims of the same hiccup, and do not count again.
func (n *node) stumbled(started time.Time, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if started.Before(n.lastStumble) || n.down.Load() {
		return
	}
	n.store.hooks.Failed()
	n.lastStumble, n.problem = time.Now(), Problem{Cause: n.store.connector.describe(err)}
	if n.stumbles++; n.stumbles >= maxStumbles {
		n.turnAway()
	}
}

// answeredIn ends a row of stumbles, if the node was quick enough.
func (n *node) answeredIn(roundTrip time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.roundTrip = roundTrip; roundTrip <= n.store.timeout {
		n.stumbles = 0
	}
}

// markDown needs n.sending.
func (n *node) markDown(err error) {
	problem := n.store.connector.diagnose(err, n.answered)
	n.store.hooks.Failed()
	n.mu.Lock()
	defer n.mu.Unlock()
	n.problem = problem
	n.turnAway()
}

// turnAway ends all waiting for the node. It needs n.mu.
func (n *node) turnAway() {
	if !n.down.Swap(true) {
		n.changed = time.Now()
	}
	for _, c := range n.queue {
		c.fail(ErrDown)
	}
	n.queue, n.queuedOps = nil, 0
	nudge(n.wake)
}

// awaitRecovery probes until the node works, and returns false if it is retired first.
func (n *node) awaitRecovery() bool {
	reported := map[string]bool{}
	ticker := time.NewTicker(probeEvery)
	defer ticker.Stop()
	for {
		// One report for the outage, and one for each mistake that a probe uncovers.
		if health := n.health(); !reported[health.LastProblem.Fix] {
			reported[health.LastProblem.Fix], reported[""] = true, true
			n.store.hooks.HealthChanged(health)
		}
		if n.store.cluster != nil {
			nudge(n.store.cluster.stale)
		}
		select {
		case <-ticker.C:
		case <-n.retired:
		}
		if isClosed(n.retired) {
			if !n.store.isClosed() {
				health := n.health()
				health.Replaced = true
				n.store.hooks.HealthChanged(health)
			}
			return false
		}
		if err := n.reconnect(); err != nil {
			n.markDown(err)
			continue
		}
		n.mu.Lock()
		n.stumbles, n.lastStumble, n.changed = 0, time.Now(), time.Now()
		n.down.Store(false)
		n.mu.Unlock()
		n.store.hooks.HealthChanged(n.health())
		return true
	}
}

// reconnect tries a new client: the old one may be stuck on a dead connection
// or a former master, and after failed dials it waits a second between tries.
func (n *node) reconnect() error {
	_ = n.client.Close() // nothing is in flight
	n.client = n.store.connector.connect(n.addr)
	// The first probe pays for the handshake. The second must be as quick as
	// requests need, or a slow node would come and go for ever.
	if err := n.probe(); err != nil {
		return err
	}
	started := time.Now()
	if err := n.probe(); err != nil {
		return err
	}
	if time.Since(started) > n.store.timeout {
		return ErrTimeout
	}
	return nil
}

// probe really writes, since PING succeeds on a replica and when out of memory.
func (n *node) probe() error {
	key := tokenbucket.Key{Zone: probeZone, ID: n.suspect}
	if n.store.cluster != nil {
		key.ID = n.store.cluster.idOn(n)
	}
	// The order matters: once a script has deleted anything, even a full server lets it write.
	kinds := []tokenbucket.Kind{tokenbucket.Reset}
	if n.store.usesSlots.Load() {
		kinds = append(kinds, tokenbucket.Hold, tokenbucket.Acquire, tokenbucket.Release)
	}
	calls := make([]*call, len(kinds))
	for i, kind := range kinds {
		calls[i] = new(call)
		calls[i].add(&tokenbucket.Op{Kind: kind, Key: key}, 0)
	}
	err := n.batcher.send(context.Background(), n.client, calls)[0].err
	if err != nil && (n.store.cluster == nil || !aboutSlots(err)) {
		return err
	}
	n.answered = true
	return nil
}
