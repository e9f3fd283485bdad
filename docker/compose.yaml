# A trial on one machine: Wardwire on PostgreSQL, writing to a HAPI FHIR server. See docs/operations.md.
name: wardwire

x-wardwire: &wardwire
  environment:
    SITE_DATABASE: postgresql://wardwire:${DATABASE_PASSWORD:?set DATABASE_PASSWORD, in letters and digits}@database/wardwire
    WARDWIRE_LISTEN__HOST: 0.0.0.0
    WARDWIRE_LISTEN__ALLOW: '["127.0.0.1", "172.28.75.0/24"]'
  volumes: [site:/site]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  depends_on:
    database: {condition: service_healthy}

services:
  wardwire:
    <<: *wardwire
    build: {context: .., dockerfile: docker/Dockerfile, target: serve}
    ports: ["127.0.0.1:2575:2575", "127.0.0.1:8080:8080"]
    restart: unless-stopped
    stop_grace_period: 45s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as it; it.urlopen('http://127.0.0.1:8080/health')"]

  train:
    <<: *wardwire
    build: {context: .., dockerfile: docker/Dockerfile, target: train}
    profiles: [train]

  database:
    image: postgres:15
    environment:
      POSTGRES_USER: wardwire
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD}
    volumes: [database:/var/lib/postgresql/data]
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, wardwire]
      interval: 2s
      retries: 30

  # It asks for no credentials, so give it no real patient.
  hapi:
    image: hapiproject/hapi:latest
    ports: ["127.0.0.1:8090:8080"]

networks:
  default:
    ipam:
      config: [{subnet: 172.28.75.0/24}]

volumes:
  site:
  database:
