package telemetry

import (
	"context"
	"fmt"

	"github.com/redis/go-redis/v9"
	"go.uber.org/zap"

	"github.com/caddy-redis-ratelimit/ratelimit/redisstore"
)

// RedisHooks reports on a store, which outlives configs: logger gives the
// running config's.
func RedisHooks(metrics *Metrics, logger func() *zap.Logger) redisstore.Hooks {
	return redisstore.Hooks{
		RoundTrip:     metrics.RedisRoundTrip,
		Failed:        metrics.RedisFailed,
		HealthChanged: func(health redisstore.Health) { logHealth(logger(), health) },
		Misconfigured: func(problem redisstore.Problem) {
			logger().Warn("cannot read the Redis Cluster's slots", problemFields(problem)...)
		},
	}
}

func logHealth(logger *zap.Logger, health redisstore.Health) {
	logger = logger.With(zap.String("node", health.Addr))
	switch {
	case health.Up:
		logger.Info("Redis is back")
	case health.Replaced:
		logger.Info("Redis is back: other nodes have taken over from this one")
	default:
		logger.Error("Redis is down: using the fallback", problemFields(health.LastProblem)...)
	}
}

func problemFields(problem redisstore.Problem) []zap.Field {
	fields := []zap.Field{zap.String("cause", problem.Cause)}
	if problem.Fix != "" {
		fields = append(fields, zap.String("fix", problem.Fix))
	}
	return fields
}

// CaptureClientLog moves go-redis's own lines, one for each failed dial, from
// stderr to the debug log. go-redis has one logger for the whole process.
func CaptureClientLog(logger func() *zap.Logger) { redis.SetLogger(clientLog(logger)) }

type clientLog func() *zap.Logger

func (l clientLog) Printf(_ context.Context, format string, args ...any) {
	if entry := l().Check(zap.DebugLevel, "go-redis"); entry != nil {
		entry.Write(zap.String("line", fmt.Sprintf(format, args...)))
	}
}
