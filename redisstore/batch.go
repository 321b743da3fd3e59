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

// A batcher turns calls into runs of the script. It belongs to one goroutine,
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
func (b *batcher) send(client *redis.Client, calls []*call) []run {
	b.group(calls)
	b.execute(client, "evalsha", b.store.script.digest, func(*run) bool { return true })
	// NOSCRIPT is the one error that proves that nothing ran.
	b.execute(client, "eval", b.store.script.source, func(r *run) bool {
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

// execute pipelines the wanted runs. The client's socket timeouts bound it.
func (b *batcher) execute(client *redis.Client, command, script string, wanted func(*run) bool) {
	ctx := context.Background()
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
	const opSize, keySize = 54, 48 // enough for most, to size the buffers
	ops := countOps(calls)
	plan := appendFloats(make([]byte, 0, clockSize+ops*opSize), float64(b.store.now().UnixMicro()))
	b.keys = b.keys[:0]
	for _, c := range calls {
		plan = appendUint16(plan, len(c.ops))
		for i := range c.ops {
			key := keyOf(&c.ops[i])
			index, seen := b.keyIndex[key]
			if !seen {
				b.keys = append(b.keys, key)
				index = len(b.keys)
				b.keyIndex[key] = index
			}
			plan = appendOp(plan, &c.ops[i], index)
		}
	}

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

// A script is the Lua source with the digest by which Redis knows it.
type script struct{ source, digest string }

func newScript(source string) script { return script{source, redis.NewScript(source).Hash()} }
