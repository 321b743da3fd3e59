package reply

import (
	"io"
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// A Watcher is a response writer that calls back once, just before the final
// header goes out. It buffers nothing, and hijacking and deadlines reach the
// real writer through Unwrap.
type Watcher struct {
	caddyhttp.ResponseWriterWrapper
	onHeader func(status int)
	seen     bool
}

// Watch wraps w.
func Watch(w http.ResponseWriter, onHeader func(status int)) *Watcher {
	return &Watcher{ResponseWriterWrapper: caddyhttp.ResponseWriterWrapper{ResponseWriter: w}, onHeader: onHeader}
}

// Settle calls back with status, unless a header has gone out already.
func (w *Watcher) Settle(status int) {
	if !w.seen {
		w.seen = true
		w.onHeader(status)
	}
}

// WriteHeader takes a 1xx for interim, but for 101, which ends HTTP on the connection.
func (w *Watcher) WriteHeader(status int) {
	if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
		w.Settle(status)
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *Watcher) Write(p []byte) (int, error) {
	w.Settle(http.StatusOK)
	return w.ResponseWriter.Write(p)
}

// ReadFrom keeps sendfile working.
func (w *Watcher) ReadFrom(r io.Reader) (int64, error) {
	w.Settle(http.StatusOK)
	return w.ResponseWriterWrapper.ReadFrom(r)
}

// FlushError is what http.ResponseController calls to flush, which sends the header.
func (w *Watcher) FlushError() error {
	w.Settle(http.StatusOK)
	return http.NewResponseController(w.ResponseWriter).Flush()
}
