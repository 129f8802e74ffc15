PYTHON ?= python3
BIN := .venv/bin
VENV := .venv/installed
RABBITMQ := .tools/rabbitmq/installed
PROMETHEUS := .tools/prometheus/installed
RCLONE := .tools/rclone/installed
MOSQUITTO := .tools/mosquitto/installed
NGINX := .tools/nginx/installed
HELM := .tools/helm/installed
IMAGE ?= daqmill:0.1.0
PROTOC := $(BIN)/python -m grpc_tools.protoc -Iproto $(wildcard proto/daqmill/wire/*.proto)
# The tests start hundreds of interpreters, which would each compile the source again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/rabbitmq/bin:$(CURDIR)/.tools/prometheus/bin:$(PATH)

.PHONY: image test-cluster run stack up down dashboards docs test lint proto simulate chaos network-faults fuzz bench

run: $(VENV)  ## a simulated experiment, in one process
	$(BIN)/daqmill run examples/simulated/run.toml

stack: $(RABBITMQ)  ## the same, as separate services over RabbitMQ
	$(BIN)/daqmill run examples/simulated/run.toml --broker local

up: $(VENV) $(RABBITMQ) $(PROMETHEUS)  ## a live simulated experiment, with its page and Prometheus
	@$(BIN)/daqmill up examples/live/run.toml --broker local --detach --http 127.0.0.1:8750 \
		--prometheus 8751 --rules helm/daqmill/rules/alerts.yml
	@$(BIN)/daqmill start --url 127.0.0.1:8750 --comment 'started by make up'

down: $(VENV)
	@$(BIN)/daqmill down --url 127.0.0.1:8750

dashboards: $(VENV)  ## after a change in tools/dashboards.py
	$(BIN)/python tools/dashboards.py

docs: $(VENV)  ## after a change in a key of the configuration, or in proto/
	$(BIN)/python tools/reference.py

test:
	@# The kernels compile while the programs download.
	$(BIN)/python tools/compile_kernels.py & \
		$(MAKE) --silent $(HELM) $(MOSQUITTO) $(NGINX) $(PROMETHEUS) $(RABBITMQ) $(RCLONE) && wait $$!
	@# Many tests wait for timers, so three workers fit two cores.
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder -rfEs

test-cluster: $(VENV) $(HELM) $(PROMETHEUS)  ## the chart, on the cluster that KUBECONFIG names
	DAQMILL_HELM_ARGS='$(HELM_ARGS)' $(BIN)/pytest -s tests/cluster

image:
	docker build --tag $(IMAGE) .

lint: $(VENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src/daqmill
	$(BIN)/lint-imports

proto: $(VENV)  ## after a change in proto/
	$(PROTOC) --python_out=src --pyi_out=src

simulate: $(VENV)  ## 10,000 seeds of the simulation
	SEEDS=10000 $(BIN)/pytest -n 2 --timeout 0 tests/simulation

chaos: $(RABBITMQ)  ## 200 faults, on real processes and a real broker
	FAULTS=200 $(BIN)/pytest -n 2 -rP --timeout 0 tests/system/test_chaos.py

network-faults: $(RABBITMQ)  ## 200 faults of links, hosts and a broker's nodes; it needs root
	NETWORK_FAULTS=200 $(BIN)/pytest -s --timeout 0 tests/system/test_hosts.py

fuzz: $(VENV)  ## the fuzz tests, for longer and with Numba's bounds checks
	HYPOTHESIS_PROFILE=long NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=.tools/bounds-checked \
		$(BIN)/pytest -n 2 --timeout 0 -k test_fuzz

bench: $(RABBITMQ)  ## see docs/performance.md
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	@# pip would compile on one core, and half of the source is in parts that are hardly imported.
	$(BIN)/python -m compileall -q -j 0 -x 'site-packages/(kubernetes|plotly|.*/tests?)/' .venv/lib src
	touch $@

$(HELM): | $(VENV)
	$(BIN)/python tools/install.py .tools/helm 'kubernetes-helm>=4.2,<5'
	touch $@

$(MOSQUITTO): | $(VENV)
	$(BIN)/python tools/install.py .tools/mosquitto mosquitto
	touch $@

$(NGINX): | $(VENV)
	$(BIN)/python tools/install.py .tools/nginx nginx
	touch $@

$(PROMETHEUS): | $(VENV)
	$(BIN)/python tools/install.py .tools/prometheus prometheus
	touch $@

$(RCLONE): | $(VENV)
	$(BIN)/python tools/install.py .tools/rclone rclone xxhash
	touch $@

$(RABBITMQ): | $(VENV)
	$(BIN)/python tools/install.py .tools/rabbitmq 'rabbitmq-server>=4.2,<5'
	touch $@

test stack chaos network-faults bench: $(VENV)
