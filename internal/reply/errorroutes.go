package reply

import (
	"maps"
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// errorRoutes returns those of r's server, for all its sites, unless r is in them already.
func errorRoutes(r *http.Request) *caddyhttp.HTTPErrorConfig {
	server, _ := r.Context().Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	if server == nil || server.Errors == nil || r.Context().Value(caddyhttp.ErrorCtxKey) != nil {
		return nil
	}
	return server.Errors
}

// wouldAnswer reports whether an error route would write a response for err.
// If none does, Caddy sends an empty body. It tries the routes' matchers on a
// copy of r, since matching, and WithError, leave traces.
func wouldAnswer(routes *caddyhttp.HTTPErrorConfig, r *http.Request, err error) bool {
	ctx, trial := r.Context(), *r
	// Error routes see the request as it was before any rewrite.
	if original, ok := ctx.Value(caddyhttp.OriginalRequestCtxKey).(http.Request); ok {
		trial.Method, trial.RequestURI, trial.URL = original.Method, original.RequestURI, new(*original.URL)
	}
	// The copy's own placeholders come first, then those that handlers gave r.
	repl := caddy.NewEmptyReplacer()
	prepared := caddyhttp.PrepareRequest(&trial, repl, nil, ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server))
	repl.Map(ctx.Value(caddy.ReplacerCtxKey).(*caddy.Replacer).Get)
	maps.Copy(prepared.Context().Value(caddyhttp.VarsCtxKey).(map[string]any), ctx.Value(caddyhttp.VarsCtxKey).(map[string]any))

	walk := errorWalk{request: routes.WithError(prepared, err), groups: map[string]bool{}}
	answered, _ := walk.routes(routes.Routes)
	return answered
}

// An errorWalk follows routes as Caddy would, up to the first handler that answers.
type errorWalk struct {
	request *http.Request
	groups  map[string]bool
	invokes int
}

func (w *errorWalk) routes(routes caddyhttp.RouteList) (answered, ended bool) {
	for i := range routes {
		route := &routes[i]
		if w.groups[route.Group] {
			continue
		}
		if matches, err := route.MatcherSets.AnyMatchWithError(w.request); err != nil {
			return false, true
		} else if !matches {
			continue
		}
		if route.Group != "" {
			w.groups[route.Group] = true
		}
		for _, handler := range route.Handlers {
			if answered, ended = w.handler(handler); ended {
				return answered, true
			}
		}
		if route.Terminal {
			return false, true
		}
	}
	return false, false
}

func (w *errorWalk) handler(handler caddyhttp.MiddlewareHandler) (answered, ended bool) {
	const maxInvokes = 32
	switch h := handler.(type) {
	case *caddyhttp.Subroute:
		return w.routes(h.Routes)
	case *caddyhttp.Invoke:
		named := w.request.Context().Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server).NamedRoutes[h.Name]
		if w.invokes++; named == nil || w.invokes > maxInvokes {
			return false, true
		}
		return w.routes(caddyhttp.RouteList{*named})
	}
	switch caddy.GetModuleName(handler) {
	case "vars", "map", "rewrite":
		// They change only the copy, and what later matchers see.
		return try(handler, w.request)
	case "file_server":
		// Sites often have a page for 404, and none for this status.
		head := *w.request
		head.Method = http.MethodHead
		return try(handler, &head)
	case "headers", "log_append", "encode", "templates", "tracing", "request_body", "timeouts", "push", "intercept", "rate_limit":
		return false, false
	case "error":
		return false, true
	default:
		return true, true
	}
}

// try runs a handler that has no effect beyond the request and its response.
func try(handler caddyhttp.MiddlewareHandler, r *http.Request) (answered, ended bool) {
	passedOn := false
	err := handler.ServeHTTP(nowhere{}, r, caddyhttp.HandlerFunc(func(http.ResponseWriter, *http.Request) error {
		passedOn = true
		return nil
	}))
	return err == nil && !passedOn, !passedOn
}

// nowhere is a response writer that keeps only its header.
type nowhere http.Header

func (w nowhere) Header() http.Header       { return http.Header(w) }
func (nowhere) WriteHeader(int)             {}
func (nowhere) Write(p []byte) (int, error) { return len(p), nil }
