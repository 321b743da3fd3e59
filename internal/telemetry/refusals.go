package telemetry

import (
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

const (
	// lineEvery is the least time between two lines about one key.
	lineEvery = time.Second
	// maxLoggedKeys at a time get lines of their own.
	maxLoggedKeys = 100
)

// A Refusal is the subject of a log line and of an event.
type Refusal struct {
	Bucket   tokenbucket.Key
	Reason   string
	Wait     time.Duration
	RemoteIP string
	ClientIP string
	Key      string // empty without log_key
	DryRun   bool
	// Count is how many refusals the line stands for.
	Count int
}

// A RefusalLog writes a key's first refusal at once, and then one line a second
// that counts the rest. It writes off the request's goroutine.
type RefusalLog struct {
	logger *zap.Logger
	emit   func(Refusal)

	mu       sync.Mutex
	recent   map[tokenbucket.Key]*Refusal
	unlogged int
}

// NewRefusalLog returns a log that also passes each real refusal's line to emit.
func NewRefusalLog(logger *zap.Logger, emit func(Refusal)) *RefusalLog {
	return &RefusalLog{logger: logger, emit: emit, recent: map[tokenbucket.Key]*Refusal{}}
}

// Add counts a refusal. It calls describe only for one that starts a line.
func (l *RefusalLog) Add(bucket tokenbucket.Key, describe func() Refusal) {
	l.mu.Lock()
	defer l.mu.Unlock()
	next := l.recent[bucket]
	switch {
	case next != nil:
		if next.Count == 0 {
			*next = describe()
		}
		next.Count++
	case len(l.recent) < maxLoggedKeys:
		first := describe()
		first.Count = 1
		l.recent[bucket] = new(Refusal)
		go l.follow(first)
	default:
		if l.unlogged++; l.unlogged == 1 {
			time.AfterFunc(lineEvery, l.writeUnlogged)
		}
	}
}

// follow writes a key's lines until it has a quiet second.
func (l *RefusalLog) follow(line Refusal) {
	for bucket := line.Bucket; line.Count > 0; {
		l.write(line)
		time.Sleep(lineEvery)

		l.mu.Lock()
		next := l.recent[bucket]
		if line, *next = *next, (Refusal{}); line.Count == 0 {
			delete(l.recent, bucket)
		}
		l.mu.Unlock()
	}
}

// write puts the key last, so that no filter can mistake its text for a field before it.
func (l *RefusalLog) write(line Refusal) {
	fields := []zap.Field{
		zap.String("zone", line.Bucket.Zone),
		zap.Duration("wait", line.Wait),
		zap.String("remote_ip", line.RemoteIP),
		zap.String("client_ip", line.ClientIP),
		zap.Stringer("id", line.Bucket.ID),
		zap.String("reason", line.Reason),
		zap.Int("count", line.Count),
	}
	if line.Key != "" {
		fields = append(fields, zap.String("key", line.Key))
	}
	if line.DryRun {
		// Other words, so that no fail2ban rule acts on a dry run.
		l.logger.Info("dry run: request would be refused", fields...)
		return
	}
	l.logger.Info("rate limit exceeded", fields...)
	l.emit(line)
}

func (l *RefusalLog) writeUnlogged() {
	l.mu.Lock()
	count := l.unlogged
	l.unlogged = 0
	l.mu.Unlock()
	l.logger.Info("more keys are refused than are logged one by one", zap.Int("count", count))
}
