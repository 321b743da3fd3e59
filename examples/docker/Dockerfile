# From the root of a checkout: docker build -f examples/docker/Dockerfile -t caddy-ratelimit .
# CI does not build this file. It does check the xcaddy line.
FROM caddy:2.11-builder AS builder
COPY . /src/ratelimit
RUN xcaddy build --with github.com/caddy-redis-ratelimit/ratelimit@v0.0.0=/src/ratelimit

FROM caddy:2.11
COPY --from=builder /usr/bin/caddy /usr/bin/caddy
