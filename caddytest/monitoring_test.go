package caddytest

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/caddy-redis-ratelimit/ratelimit/internal/testbed"
)

// refuseWithMonitoring returns the example's instance once its log file has a refusal.
func refuseWithMonitoring(t *testing.T, collector string) (c *instance, logFile string) {
	t.Helper()
	s := onRedis(testbed.StartRedis(t).Addr).withBackend(serve(t, func(http.ResponseWriter, *http.Request) {}))
	s.env = []string{"OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf", "OTEL_EXPORTER_OTLP_ENDPOINT=http://" + collector, "OTEL_BSP_SCHEDULE_DELAY=50"}
	c = s.start(t, example(t, "monitoring"))
	expectLimited(t, 10, 5, 5.0/60, fleet{c}.getter("/"))
	logFile = filepath.Join(c.dir, "rate-limit.log")
	eventually(t, "the refusal is logged", func() bool {
		content, _ := os.ReadFile(logFile)
		return strings.Contains(string(content), "rate limit exceeded")
	})
	fleet{c}.expectNoFallback()
	return c, logFile
}

func TestTheDecisionReachesAccessLogsAndSpans(t *testing.T) {
	t.Parallel()
	var mu sync.Mutex
	var spans strings.Builder
	c, _ := refuseWithMonitoring(t, serve(t, func(_ http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		_, _ = io.Copy(&spans, r.Body)
	}))
	eventually(t, "the access log and a span have the zone", func() bool {
		mu.Lock()
		defer mu.Unlock()
		// In protobuf, the value follows its key and four bytes of framing.
		return strings.Contains(spans.String(), "rate_limit.exceeded\x12\x05\x0a\x03api") && strings.Contains(c.Output(), `"limited_by":"api"`)
	})
	expectMatch(t, c.Output(), `"remaining":4\b`)
}
