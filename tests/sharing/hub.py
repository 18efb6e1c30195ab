"""The loopback hub, with the routes that an upload uses."""

import base64
import hashlib
import json
import re

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tests.weights.hub_server import Hub, _Handler

TOKEN = "hf_" + "t" * 20
_ID = r"^[\w.-]+(/[\w.-]+)?$"


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Dataset(_Strict):
    type: str = Field(pattern=_ID)
    name: str
    config: str = ""
    split: str = ""
    revision: str = ""


class _Metric(_Strict):
    type: str
    value: float
    name: str
    args: dict[str, str | float]


class _Result(_Strict):
    task: dict[str, str]
    dataset: _Dataset
    metrics: list[_Metric]


class _Index(_Strict):
    name: str
    results: list[_Result]


class _Card(_Strict):
    """The fields of the hub's metadata that Milepost writes."""

    base_model: str = Field("a/b", pattern=_ID)
    base_model_relation: str = Field("finetune", pattern="^(adapter|finetune)$")
    datasets: list[str] = []
    library_name: str
    license: str = Field("mit", pattern=r"^[a-z0-9.-]+$")
    pipeline_tag: str
    tags: list[str]
    index: list[_Index] = Field([], alias="model-index")


class WritableHub(Hub):
    """`org/model` is there once it has been created."""

    def __init__(self):
        super().__init__()
        self.RequestHandlerClass, self.private, self.large = _Writer, None, {}

    @property
    def files(self):
        return self.commits.get(self.branches.get("main"), {})


class _Writer(_Handler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if hub.private is None or (hub.private and self.headers["Authorization"] != f"Bearer {TOKEN}"):
            return self.fail(401, "RepoNotFound")
        if path == "/api/models/org/model":
            siblings = [{"rfilename": name} for name in hub.files]
            return self.json({"id": "org/model", "private": hub.private, "siblings": siblings})
        if (named := re.search(r"/(?:resolve|tree)/[^/]+/(.+)", path)) and named[1] not in hub.files:
            return self.fail(404, "EntryNotFound")
        return super().do_GET()

    do_HEAD = do_GET

    def do_POST(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers["Content-Length"]))
        hub.requests.append((self.command, path))
        for pattern, (status, code) in hub.refuse.items():
            if re.search(pattern, path):
                return self.fail(status, code)
        if path.startswith("/storage/"):
            hub.large[hashlib.sha256(body).hexdigest()] = body
            return self.json({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.fail(401, "Unauthorized")
        if path.endswith("/commit/main"):
            return self.commit(map(json.loads, body.splitlines()))
        return getattr(self, re.sub(r"\W", "_", path.removesuffix("/main").rpartition("/")[2]))(
            json.loads(body)
        )

    do_PUT = do_POST

    def create(self, request):
        if is_new := self.server.private is None:
            self.server.private = request.get("visibility") == "private"
        self.json({"url": f"{self.server.url}/org/model"}, 200 if is_new else 409)

    def settings(self, request):
        self.server.private = request["visibility"] == "private"
        self.json({})

    def validate_yaml(self, request):
        try:
            _Card.model_validate(yaml.safe_load(request["content"].split("\n---\n")[0]))
        except ValidationError as error:
            return self.json({"errors": [{"message": str(error)}]}, 400)
        return self.json({})

    def preupload(self, request):
        modes = {each["path"]: each["path"].endswith((".safetensors", ".zip")) for each in request["files"]}
        files = [{"path": p, "uploadMode": "lfs" if is_large else "regular"} for p, is_large in modes.items()]
        self.json({"files": [each | {"shouldIgnore": False} for each in files]})

    def batch(self, request):
        upload = {"actions": {"upload": {"href": f"{self.server.url}/storage/blob?signature={TOKEN}"}}}
        self.json(
            {"objects": [o | ({} if o["oid"] in self.server.large else upload) for o in request["objects"]]}
        )

    def commit(self, lines):
        files = dict(self.server.files)
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                is_large = kind == "lfsFile"
                files[value["path"]] = (
                    self.server.large[value["oid"]] if is_large else base64.b64decode(value["content"])
                )
        commit = self.server.push(files)
        self.json({"commitUrl": f"{self.server.url}/org/model/commit/{commit}", "commitOid": commit})

    def json(self, value, status=200):
        self.reply(status, body := json.dumps(value).encode(), {"Content-Type": "application/json"})
        if self.command in ("POST", "PUT"):
            self.wfile.write(body)
