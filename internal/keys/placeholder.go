package keys

import (
	"fmt"
	"net/http"
	"net/textproto"
	"strings"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2"
)

// The placeholders that a client writes itself, and can send more than once.
const (
	HeaderPrefix = "http.request.header."
	QueryPrefix  = "http.request.uri.query."
	CookiePrefix = "http.request.cookie."
)

// ClientIP is the full name of {client_ip}.
const ClientIP = "http.vars.client_ip"

// A Placeholder reads one value from requests.
type Placeholder struct {
	Name string

	reader reader
	field  string // of a header, query or cookie
	// normalize gives every spelling of a value the same text.
	normalize       func(string) string
	isClientAddress bool
	keepsPort       bool

	advisor         *Advisor
	reportedUnknown atomic.Bool
}

type reader uint8

const (
	fromReplacer reader = iota
	fromClientIP
	fromPeer
	fromHeader
	fromQuery
	fromCookie
	fromHostPort
	fromHostLabel
	fromPath
	fromOriginalPath
	fromClientCert
)

// ParsePlaceholder reads text that is one placeholder and nothing else.
func ParsePlaceholder(text string, advisor *Advisor) (*Placeholder, error) {
	texts, names, err := split(strings.TrimSpace(text))
	if err != nil {
		return nil, err
	}
	if len(names) != 1 || texts[0]+texts[1] != "" {
		return nil, fmt.Errorf("%q is not a single placeholder, such as {http.vars.plan}", text)
	}
	return newPlaceholder(names[0], advisor), nil
}

func newPlaceholder(name string, advisor *Advisor) *Placeholder {
	p := &Placeholder{Name: name, advisor: advisor, normalize: func(text string) string { return text }}
	cut := func(prefix string) (found bool) {
		p.field, found = strings.CutPrefix(name, prefix)
		return found
	}
	switch {
	case name == ClientIP:
		p.reader, p.isClientAddress = fromClientIP, true
	case name == "http.request.remote.host", name == "http.request.remote":
		p.reader, p.isClientAddress = fromPeer, true
	case name == "http.request.host":
		p.normalize = normalizeHost
	case name == "http.request.hostport":
		p.reader, p.normalize, p.keepsPort = fromHostPort, normalizeHostPort, true
	case name == "http.request.uri", name == "http.request.orig_uri", name == "http.request.uri_escaped":
		p.normalize = uriNormalizer(name)
	case cut("http.request.host.labels") && isNumbered(p.field):
		p.reader, p.normalize = fromHostLabel, strings.ToLower
	case cut(HeaderPrefix):
		p.reader, p.field = fromHeader, textproto.CanonicalMIMEHeaderKey(p.field)
	case cut(QueryPrefix):
		p.reader = fromQuery
	case cut(CookiePrefix):
		p.reader = fromCookie
	case cut("http.request.tls.client."):
		p.reader = fromClientCert
	case cut("http.request.uri.path") && isPathPart(p.field):
		p.reader, p.normalize = fromPath, pathNormalizer(p.field)
	case cut("http.request.orig_uri.path") && isPathPart(p.field):
		p.reader, p.normalize = fromOriginalPath, pathNormalizer(p.field)
	}
	return p
}

// Values returns what the placeholder stands for in r, using room if it has to.
// There is one value, perhaps empty, unless the client sent several: Caddy would
// join those into a text that is none of them. The caller must not change them.
func (p *Placeholder) Values(r *http.Request, room []string) []string {
	var sent []string
	switch p.reader {
	case fromHeader:
		sent = r.Header[p.field]
	case fromQuery:
		sent = r.URL.Query()[p.field]
	case fromCookie:
		for _, cookie := range r.Cookies() {
			if strings.EqualFold(cookie.Name, p.field) {
				sent = append(sent, cookie.Value)
			}
		}
	default:
		return append(room, p.value(r))
	}
	if len(sent) == 0 {
		return append(room, "")
	}
	return sent
}

func (p *Placeholder) value(r *http.Request) string {
	switch p.reader {
	case fromClientIP:
		return clientAddress(r, p.advisor)
	case fromPeer:
		p.advisor.checkPeer(r)
		return strings.TrimPrefix(r.RemoteAddr, "@") // a Unix socket has none
	case fromHostPort:
		return servedHostPort(r)
	case fromHostLabel:
		return hostLabel(r.Host, p.field)
	case fromPath:
		return pathPart(r.URL.Path, p.field)
	case fromOriginalPath:
		return pathPart(originalPath(r), p.field)
	case fromClientCert:
		// With no certificate, Caddy's fingerprint is the hash of nothing: the same for all.
		if r.TLS == nil || len(r.TLS.PeerCertificates) == 0 {
			return ""
		}
	}
	text, known := r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer).GetString(p.Name)
	if !known && !p.reportedUnknown.Load() && !p.reportedUnknown.Swap(true) {
		p.advisor.unknownPlaceholder(p.Name)
	}
	return p.normalize(text)
}
