package redisstore

import (
	"context"

	"github.com/redis/go-redis/v9"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// maxBatch bounds the ops in one round trip, and so how long the script keeps
// Redis from its other clients: a few milliseconds.
const maxBatch = 512

// A run is one execution of the script, for some calls.
type run struct {
	calls []*call
	cmd   *redis.Cmd
	err   error
}

// A batcher turns calls into runs of the script. It serves one batch at a time,
// and keeps its buffers from batch to batch.
type batcher struct {
	store    *Store
	runs     []run
	runOfID  map[tokenbucket.ID]int
	keyIndex map[redisKey]int
	keys     []redisKey
}

func newBatcher(store *Store) *batcher {
	return &batcher{store: store, runOfID: map[tokenbucket.ID]int{}, keyIndex: map[redisKey]int{}}
}

// send runs calls in one round trip, or two if the server lacks the script. The
// runs that it returns are valid until the next send.
func (b *batcher) send(ctx context.Context, client *redis.Client, calls []*call) []run {
	b.group(calls)
	b.execute(ctx, client, "evalsha", b.store.script.digest, func(*run) bool { return true })
	// NOSCRIPT is the one error that proves that nothing ran.
	b.execute(ctx, client, "eval", b.store.script.source, func(r *run) bool {
		return r.err != nil && redis.HasErrorPrefix(r.err, "NOSCRIPT")
	})
	return b.runs
}

// group makes one run of all the calls, or where keys must share a cluster
// slot, one for each ID.
func (b *batcher) group(calls []*call) {
	clear(b.runs)
	b.runs = b.runs[:0]
	if !b.store.slotBound.Load() {
		b.runs = append(b.runs, run{calls: calls})
		return
	}
	clear(b.runOfID)
	for i, c := range calls {
		if !c.alone && !c.asking {
			id := c.ops[0].Key.ID
			if shared, ok := b.runOfID[id]; ok {
				b.runs[shared].calls = append(b.runs[shared].calls, c)
				continue
			}
			b.runOfID[id] = len(b.runs)
		}
		b.runs = append(b.runs, run{calls: calls[i : i+1 : i+1]})
	}
}

// execute pipelines the wanted runs.
func (b *batcher) execute(ctx context.Context, client *redis.Client, command, script string, wanted func(*run) bool) {
	var pipeline redis.Pipeliner
	for i := range b.runs {
		r := &b.runs[i]
		if r.cmd = nil; !wanted(r) {
			continue
		}
		if pipeline == nil {
			pipeline = client.Pipeline()
		}
		if r.calls[0].asking {
			pipeline.Do(ctx, "asking")
		}
		r.cmd = pipeline.Do(ctx, b.arguments(command, script, r.calls)...)
	}
	if pipeline == nil {
		return
	}
	_, _ = pipeline.Exec(ctx) // each command holds its own error
	for i := range b.runs {
		if r := &b.runs[i]; r.cmd != nil {
			var reply string
			if reply, r.err = r.cmd.Text(); r.err == nil {
				r.err = readReply(reply, r.calls)
			}
		}
	}
}

// arguments returns the whole command for one run, in the form go-redis takes.
func (b *batcher) arguments(command, script string, calls []*call) []any {
	const planSize, keySize = 256, 40 // enough for most, to size the buffers
	b.keys = b.keys[:0]
	plan := appendFloats(make([]byte, 0, planSize+4*len(calls)), float64(b.store.now().UnixMicro()))
	plan = appendPlan(plan, calls, b.indexOf)

	args := append(make([]any, 0, len(b.keys)+4), command, script, len(b.keys))
	names := make([]byte, 0, len(b.keys)*keySize)
	for i := range b.keys {
		start := len(names)
		names = b.keys[i].appendTo(names, b.store.prefix)
		args = append(args, names[start:])
		delete(b.keyIndex, b.keys[i])
	}
	return append(args, plan)
}

// indexOf counts as Lua does, from 1.
func (b *batcher) indexOf(key redisKey) int {
	index, seen := b.keyIndex[key]
	if !seen {
		b.keys = append(b.keys, key)
		index = len(b.keys)
		b.keyIndex[key] = index
	}
	return index
}

// A script is the Lua source with the digest by which Redis knows it.
type script struct{ source, digest string }

func newScript(source string) script { return script{source, redis.NewScript(source).Hash()} }
