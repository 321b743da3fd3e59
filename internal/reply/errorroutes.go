package reply

import (
	"context"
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
	ctx := r.Context()
	repl := caddy.NewEmptyReplacer()
	repl.Map(ctx.Value(caddy.ReplacerCtxKey).(*caddy.Replacer).Get)
	ctx = context.WithValue(ctx, caddy.ReplacerCtxKey, repl)
	ctx = context.WithValue(ctx, caddyhttp.VarsCtxKey, maps.Clone(ctx.Value(caddyhttp.VarsCtxKey).(map[string]any)))

	trial := routes.WithError(r.WithContext(ctx), err)
	// Error routes see the request as it was before any rewrite.
	if original, ok := ctx.Value(caddyhttp.OriginalRequestCtxKey).(http.Request); ok {
		trial.Method, trial.URL = original.Method, new(*original.URL)
	}
	walk := errorWalk{request: trial, groups: map[string]bool{}}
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
		err := handler.ServeHTTP(nil, w.request, caddyhttp.HandlerFunc(func(http.ResponseWriter, *http.Request) error { return nil }))
		return false, err != nil
	case "headers", "log_append", "encode", "templates", "tracing", "request_body", "timeouts", "push", "intercept", "rate_limit":
		return false, false
	case "error":
		return false, true
	default:
		return true, true
	}
}
