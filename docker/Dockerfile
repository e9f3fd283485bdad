# From the repository's root: docker build -f docker/Dockerfile --target serve -t wardwire .
FROM python:3.11-slim AS build
COPY pyproject.toml README.md /source/
COPY wardwire /source/wardwire
RUN python -m venv /opt/wardwire && /opt/wardwire/bin/pip install --no-cache-dir '/source[postgresql]'

FROM build AS build-train
# PyPI's torch brings gigabytes of CUDA. Name another index here to train on a GPU.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN /opt/wardwire/bin/pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0 \
    && /opt/wardwire/bin/pip install --no-cache-dir '/source[compare,dask,postgresql]'

FROM python:3.11-slim AS base
RUN useradd --uid 10001 --home-dir /site wardwire && install -d -o wardwire -g wardwire -m 700 /site
ENV PATH=/opt/wardwire/bin:$PATH
USER 10001
WORKDIR /site
VOLUME /site
ENTRYPOINT ["wardwire"]

FROM base AS train
COPY --from=build-train /opt/wardwire /opt/wardwire
CMD ["train", "--help"]

FROM base AS serve
COPY --from=build /opt/wardwire /opt/wardwire
EXPOSE 2575 8080
CMD ["serve"]
