FROM python:3.12-slim AS build
RUN pip install --no-cache-dir uv
WORKDIR /source
COPY . .
RUN UV_PROJECT_ENVIRONMENT=/opt/interlock uv sync --frozen --no-dev --all-extras --no-editable --compile-bytecode

FROM python:3.12-slim
COPY --from=build /opt/interlock /opt/interlock
RUN useradd --uid 10001 --create-home interlock
ENV PATH=/opt/interlock/bin:$PATH
USER 10001
# Mount your project here. Without a langgraph.json in it, the bundled agents are served.
WORKDIR /graphs
EXPOSE 8000
CMD ["interlock", "web", "--host", "0.0.0.0", "--port", "8000"]
