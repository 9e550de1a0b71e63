"""Serve MLflow's UI on loopback, and print a link to the view of each table and of each model."""

import logging
import socket
import threading
import warnings
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlencode

import uvicorn
from flask import Response, render_template_string, request
from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from fuzzy_core.errors import InputError
from pipeline.config.schema import TrackingSettings
from pipeline.environment import override_environment
from pipeline.tracking import tags, views
from pipeline.tracking.store import connect_to_store, format_root_cause, format_server_url, resolve_store_uri

log = logging.getLogger(__name__)

UI_HOST = "127.0.0.1"
MAX_TABLE_LINKS = 10
POLL_INTERVAL_SECONDS = 2.0
ASSISTANT_ROUTES = "/ajax-api/3.0/mlflow/assistant"
# The UI stores one layout for each experiment, and loses a saved view's on Back and reload. So each link stores its
# own, under a key with a suffix. A stored layout is left unchanged, because the user may have edited it.
# The styles widen the list of runs beside the charts, and wrap the cells of the Compare page: neither has a setting.
PAGE_HEAD_TEMPLATE = """<script>
localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
{% if view %}{
  const experiments = JSON.stringify([{{ experiment_id|tojson }}]);
  const key = `MLflowLocalStorage-1.1-ExperimentPage-${experiments}-ReactComponentState`;
  for (const name of ["getItem", "setItem"]) {
    const method = Storage.prototype[name];
    Storage.prototype[name] = function (item, ...rest) {
      return method.call(this, item === key ? key + {{ (view.key + view.order_by)|tojson }} : item, ...rest);
    };
  }
  if (!localStorage.getItem(key)) localStorage.setItem(key, JSON.stringify({{ view.layout|tojson }}));
  localStorage.setItem("mlflow.workflowType_v1", '"machine_learning"');
  if (!location.hash) history.replaceState(null, "", {{ route|tojson }});
}{% endif %}
</script><style>
.react-resizable[style*="0 0 295px"] { flex-basis: 450px !important }
.mlflow-compare-run-table .truncate-text { white-space: normal !important; overflow-wrap: anywhere }
button[data-assistant-ui] { display: none !important }
</style>"""

AsgiApp = Callable[..., Awaitable[None]]


@dataclass(frozen=True)
class ViewLink:
    kind: str  # "table" or "model".
    name: str
    view: views.RunsView
    is_empty: bool = False  # A registered model that has no checks yet.

    def build_route(self, experiment_id: str, is_saved: bool = False) -> str:
        if self.is_empty:
            return f"#/models/{quote(self.name, safe='')}"
        return self.view.build_saved_route(experiment_id) if is_saved else self.view.build_route(experiment_id)


@dataclass
class LinkIndex:
    """The tables and models of an experiment's runs. A run that logged no result, as after a typo, adds none."""

    client: MlflowClient
    experiment_name: str
    experiment_id: str | None = None
    links: dict[tuple[str, str], ViewLink] = field(default_factory=dict)  # By kind and name.
    _last_end_time: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def refresh(self) -> list[ViewLink]:
        """Read up to 1,000 runs that ended since the last call, and return every link, the latest first."""
        with self._lock:
            if not self.experiment_id and (experiment := self.client.get_experiment_by_name(self.experiment_name)):
                self.experiment_id = experiment.experiment_id
            if self.experiment_id:
                query = f"tags.`{tags.UPLOADED}` = 'true' and attributes.end_time > {self._last_end_time}"
                for run in self.client.search_runs([self.experiment_id], query, order_by=["end_time DESC"])[::-1]:
                    self._add_run(run)
                    self._last_end_time = run.info.end_time
            return list(reversed(self.links.values()))

    def _add_run(self, run: Run) -> None:
        if checked_name := run.data.tags.get(tags.MODEL_NAME):
            self._add_link(ViewLink("model", checked_name, views.build_model_view(checked_name)))
        elif table := run.data.params.get("table"):
            metric = next((name for name in views.RANKING_METRICS if name in run.data.metrics), None)
            link = ViewLink("table", table, views.build_table_view(table, metric or views.DEFAULT_RANKING_METRIC))
            self._add_link(link if metric else self.links.get(("table", table), link))
            if name := _get_registered_name(run):
                link = ViewLink("model", name, views.build_model_view(name), is_empty=True)
                self._add_link(self.links.get(("model", name), link))

    def _add_link(self, link: ViewLink) -> None:
        self.links.pop((link.kind, link.name), None)
        self.links[link.kind, link.name] = link


def _get_registered_name(run: Run) -> str | None:
    name = run.data.params.get("tracking.register", "null")
    has_model = run.info.status == "FINISHED" and run.outputs and run.outputs.model_outputs
    return name if has_model and name != "null" else None


def _select_links(links: list[ViewLink]) -> Iterator[ViewLink]:
    yield from [link for link in links if link.kind == "table"][:MAX_TABLE_LINKS]
    yield from (link for link in links if link.kind == "model")


def _print_link(link: ViewLink, url: str) -> None:
    title = f"{link.name}, not checked yet" if link.is_empty else link.view.title
    print(f"{title}: {url}", flush=True)


def run_ui_server(settings: TrackingSettings, port: int) -> None:
    uri = resolve_store_uri(settings)
    index = LinkIndex(connect_to_store(uri), settings.experiment)
    if uri.startswith(("http://", "https://")):
        _print_server_links(index, format_server_url(uri))
        return
    try:
        listener = socket.create_server((UI_HOST, port))
    except OSError:
        raise InputError(f"Port {port} is in use. Choose another, such as port={port + 1}.") from None

    from mlflow import server

    server.app.after_request(lambda response: _add_page_head(response, index))
    variables = {server.BACKEND_STORE_URI_ENV_VAR: uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with listener, override_environment(variables), suppress(KeyboardInterrupt):
        with warnings.catch_warnings(action="ignore"):  # MLflow uses deprecated APIs of its dependencies.
            from mlflow.server.fastapi_app import app

        base_url = f"http://{UI_HOST}:{port}"
        print(f"The MLflow UI runs at {base_url} until you press Ctrl-C.", flush=True)
        stop_event = threading.Event()
        threading.Thread(target=_watch_links, args=(index, base_url, stop_event), daemon=True).start()
        config = uvicorn.Config(_disable_assistant(app), log_level="error", timeout_graceful_shutdown=2)
        try:
            uvicorn.Server(config).run([listener])
        finally:
            stop_event.set()


def _print_server_links(index: LinkIndex, base_url: str) -> None:
    """Save each view in the experiment, since a server's pages cannot be changed, and print its link."""
    print(f"That server has its own UI: {base_url}")
    links, is_saved = list(_select_links(index.refresh())), True
    try:
        for link in links:
            index.client.set_experiment_tag(str(index.experiment_id), *link.view.to_tag())
    except MlflowException as error:
        log.warning(f"These links filter the runs, but their charts could not be saved: {format_root_cause(error)}")
        is_saved = False
    for link in links:
        _print_link(link, f"{base_url}/{link.build_route(str(index.experiment_id), is_saved)}")


def _watch_links(index: LinkIndex, base_url: str, stop_event: threading.Event) -> None:
    """Print each link once, including those of runs that end while the UI is open."""
    seen: set[tuple[str, str, bool]] = set()
    while not stop_event.is_set():
        with suppress(MlflowException):  # A busy database is read again at the next poll.
            links = index.refresh()
            for link in _select_links([link for link in links if (link.kind, link.name, link.is_empty) not in seen]):
                _print_link(link, f"{base_url}/?{urlencode({link.kind: link.name})}")
            seen |= {(link.kind, link.name, link.is_empty) for link in links}
        stop_event.wait(POLL_INTERVAL_SECONDS)


def _add_page_head(response: Response, index: LinkIndex) -> Response:
    """Add styles to the UI's page, and the layout and route of the view that `?table=` or `?model=` names."""
    if request.path != "/" or response.status_code != HTTPStatus.OK:
        return response
    index.refresh()
    context = {}
    for kind, build_view in (("table", views.build_table_view), ("model", views.build_model_view)):
        if (name := request.args.get(kind)) and (experiment_id := index.experiment_id):
            link = index.links.get((kind, name)) or ViewLink(kind, name, build_view(name))
            context = {"view": link.view, "experiment_id": experiment_id, "route": link.build_route(experiment_id)}
    head = render_template_string(PAGE_HEAD_TEMPLATE, **context)
    response.direct_passthrough = False
    response.set_data(response.get_data().replace(b"<head>", b"<head>" + head.encode(), 1))
    for header in ("ETag", "Last-Modified"):  # They describe the static file, and a 304 would keep an old route.
        response.headers.remove(header)
    return response


def _disable_assistant(app: AsgiApp) -> AsgiApp:
    """Answer 404 on the routes of MLflow's chat assistant, which every page calls to probe for LLM providers."""

    async def route_request(scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "http" and scope["path"].startswith(ASSISTANT_ROUTES):
            await send({"type": "http.response.start", "status": HTTPStatus.NOT_FOUND.value})
            await send({"type": "http.response.body"})
        else:
            await app(scope, receive, send)

    return route_request
