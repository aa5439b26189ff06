"""Which of the server's settings a site accepts, and what it reports back."""

import dataclasses
import sys
from pathlib import Path

import msgspec
import pytest

from client_app.handler import RequestHandler
from client_app.site import LocalSite, create_site_from_node_config
from client_app.validation import ConfigRejectedError
from conf.compose import compose
from conf.groups import list_groups
from conf.schema import COMPONENTS, ClientSettings, SettingsError
from conf.session import get_site_settings
from strategies.round import wire
from strategies.round.wire import Hello, Response

INCOMPLETE_CHOICES = {"model=custom", "model=hf", "data=custom"}


def receive_settings(*overrides, config_dir=None):
    """Return the server's settings as a site decodes them."""
    sent = msgspec.json.encode(get_site_settings(compose(overrides, config_dir)))
    return msgspec.json.decode(sent, type=ClientSettings)


@pytest.fixture(scope="module")
def mnist_settings():
    return receive_settings("data=mnist")


def replace_keys(settings, group, **keys):
    return dataclasses.replace(settings, **{group: getattr(settings, group) | keys})


def create_site(*overrides, **options):
    return LocalSite("a", Path("no-state"), overrides, **options)


@pytest.mark.parametrize(
    "choice",
    [
        c
        for g in COMPONENTS
        for n in list_groups()[g]
        if (c := f"{g}={n}") not in INCOMPLETE_CHOICES
    ],
)
def test_every_built_in_choice_is_accepted_unchanged(choice):
    received = receive_settings(choice)
    assert create_site().apply_overrides(received) == received


def test_the_servers_numbers_are_accepted_and_the_sites_overrides_take_precedence(tmp_path):
    received = receive_settings(
        "data=mnist", "model.hidden=[7,5]", "strategy.eps=0.5", "data.augment=true"
    )
    site = create_site(f"data.path={tmp_path}", "device=cpu", "threads=3", "data.augment=false")
    settings = site.apply_overrides(dataclasses.replace(received, device="cuda:3", threads=99))
    assert (settings.model["hidden"], settings.strategy["eps"]) == ([7, 5], 0.5)
    assert (settings.data["path"], settings.data["augment"]) == (str(tmp_path), False)
    assert (settings.device, settings.threads) == ("cpu", 3)
    assert create_site().apply_overrides(dataclasses.replace(received, threads=99)).threads is None


@pytest.mark.parametrize(
    ("clients", "threads"),
    [("clients.total=3", 5), ("clients.total=20", 1), ("clients.per_round=2", 8)],
)
def test_sites_on_one_machine_divide_its_cores(monkeypatch, clients, threads):
    monkeypatch.setattr("workloads.cores.get_core_count", lambda: 16)
    assert (
        create_site(shares_machine=True).apply_overrides(receive_settings(clients)).threads
        == threads
    )
    assert (
        create_site("threads=3", shares_machine=True)
        .apply_overrides(receive_settings(clients))
        .threads
        == 3
    )


@pytest.mark.parametrize("group", COMPONENTS)
@pytest.mark.parametrize(
    "keys",
    [
        {"_target_": "this.s"},
        {"_target_": "this.s", "name": "unheard-of", "mode": "x"},
        {"inner": {"_target_": "this.s"}},
        {"inner": {"deeper": {"_target_": "this.s"}}},
        {"inner": [{"_target_": "this.s"}]},
        {"path": "/srv/other"},
        {"path": 0},
        {"weights": "model.pt"},
        {"pretrained": "someone/model"},
        {"pretrained": True},
        {"trust_remote_code": True},
        {"trust_remote_code": 1},
        {"loss": "this.s"},
        {"_adapter_": "this.s"},
        {"tokenizer": "someone/model"},
        {"metrics": ["this.s"]},
        {"anything": "${oc.env:HOME}"},
    ],
    ids=str,
)
def test_nothing_that_names_code_a_path_or_a_download_is_accepted(mnist_settings, group, keys):
    with pytest.raises(ConfigRejectedError, match=rf"the server asks for {group}\."):
        create_site().apply_overrides(replace_keys(mnist_settings, group, **keys))
    assert "this" not in sys.modules


def test_another_groups_target_is_not_accepted(mnist_settings):
    with pytest.raises(ConfigRejectedError, match=r"model\._target_"):
        create_site().apply_overrides(
            dataclasses.replace(mnist_settings, model=mnist_settings.data)
        )


def test_text_is_never_interpolated():
    received = replace_keys(receive_settings("partition=natural"), "partition", by="${oc.env:HOME}")
    assert create_site().apply_overrides(received).partition["by"] == "${oc.env:HOME}"


def test_the_sites_own_target_gets_the_servers_numbers():
    received = receive_settings(
        "model=custom", "model._target_=the.servers.Net", "+model.in_features=4"
    )
    model = create_site("model._target_=torch.nn.Linear").apply_overrides(received).model
    assert (model["_target_"], model["in_features"]) == ("torch.nn.Linear", 4)


def test_a_hub_model_needs_the_sites_consent_and_its_tokenizer_follows():
    overrides = ("data=hf", "model=hf", "model.pretrained=someone/model")
    with pytest.raises(ConfigRejectedError, match="someone/model"):
        create_site().apply_overrides(receive_settings(*overrides))
    site = create_site("model.pretrained=copy")
    settings = site.apply_overrides(receive_settings(*overrides))
    assert settings.model["pretrained"] == settings.data["tokenizer"] == "copy"
    with pytest.raises(ConfigRejectedError, match=r"data\.tokenizer=another"):
        site.apply_overrides(receive_settings(*overrides, "data.tokenizer=another"))


def test_the_server_names_columns_but_cant_lower_a_sites_privacy_floor():
    received = receive_settings(
        "data=csv", "data.label=Größe (cm)", "data.ignore=[id]", "data.min_count=9"
    )
    assert create_site().apply_overrides(received) == received
    lower = replace_keys(received, "data", min_count=1)
    with pytest.raises(ConfigRejectedError, match=r"data\.min_count below 5"):
        create_site().apply_overrides(lower)
    assert create_site("data.min_count=2").apply_overrides(lower).data["min_count"] == 2


@pytest.mark.parametrize("choice", ["csv", "hf"])
def test_a_site_ignores_its_own_columns_and_the_servers(choice):
    received = receive_settings(f"data={choice}", "data.ignore=[name]")
    assert create_site("data.ignore=[email]").apply_overrides(received).data["ignore"] == [
        "email",
        "name",
    ]


@pytest.mark.parametrize("choice", ["csv", "hf", "folder"])
@pytest.mark.parametrize(
    ("site_count", "server_count", "expected"), [(50, 5, 50), (50, 1, 50), (10, 30, 30), (2, 5, 2)]
)
def test_a_server_can_only_raise_min_count(choice, site_count, server_count, expected):
    received = receive_settings(f"data={choice}", f"data.min_count={server_count}")
    assert (
        create_site(f"data.min_count={site_count}").apply_overrides(received).data["min_count"]
        == expected
    )


def test_floors_in_a_sites_yaml_file_hold(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/local.yaml").write_text("defaults: [hf]\nignore: [nom]\ngroup_column: nip\n")
    for arguments in ([], ["data.group_column=row"]):
        received = receive_settings("data=hf", "data.ignore=[tel]", *arguments)
        data = create_site("data=local", config_dir=tmp_path).apply_overrides(received).data
        assert (data["ignore"], data["group_column"]) == (["nom", "tel"], "nip")


def test_a_key_of_another_choice_applies_only_to_runs_with_that_choice():
    node = create_site("task.metrics=[my.recall]", "strategy.eps=0.5")
    custom = node.apply_overrides(
        receive_settings("task=custom", "task.metrics=[my.recall]", "strategy=fedams")
    )
    assert (custom.task["metrics"], custom.strategy["eps"]) == (["my.recall"], 0.5)
    assert node.apply_overrides(receive_settings("strategy=fedavg")) == receive_settings(
        "strategy=fedavg"
    )
    assert (
        "metricz" in create_site("task.metricz=[]").apply_overrides(receive_settings()).task
    )  # Building it fails.


def test_a_choice_in_the_sites_config_dir_is_trusted(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "mine.yaml").write_text("name: mine\n_target_: my.Net\nkind: wide\n")
    received = receive_settings("model=mine", config_dir=tmp_path)
    assert create_site(config_dir=tmp_path).apply_overrides(received).model == received.model
    with pytest.raises(ConfigRejectedError, match=r"my\.Net"):
        create_site().apply_overrides(received)


def test_a_site_with_files_doesnt_silently_train_on_built_in_data(tmp_path):
    with pytest.raises(ConfigRejectedError, match="the run's data=digits has no such setting"):
        create_site(f"data.path={tmp_path}").apply_overrides(receive_settings())
    with pytest.raises(
        ConfigRejectedError, match="the run has data=digits, and this site data=mnist"
    ):
        create_site("data=mnist").apply_overrides(receive_settings())


def test_the_servers_paths_stay_with_it(tmp_path):
    paths = ("data.path", "model.weights", "+data.cache_dir", "+model.vocabulary")
    received = receive_settings("data=mnist", *(f"{key}={tmp_path}/secret" for key in paths))
    assert b"secret" not in msgspec.json.encode(received)
    with pytest.raises(
        ConfigRejectedError, match=r"model\.vocabulary is a path: give this site's own"
    ):
        create_site().apply_overrides(received)


def test_an_error_reaches_the_server_without_its_message(mnist_settings, monkeypatch):
    def survey(self):
        raise KeyError("patient 4711")

    monkeypatch.setattr("workloads.data.mnist.Mnist.survey", survey)
    hello = bytes(wire.Frame(Hello(wire.Section(msgspec.json.encode(mnist_settings)))))
    response = RequestHandler(create_site()).handle_request(hello)
    assert wire.unpack(response, Response).problem.startswith("it raised KeyError")
    assert b"4711" not in bytes(response)


def test_a_stock_supernode_is_named_by_its_node_config(tmp_path):
    config = {"site": "north", "overrides": "threads=2 device=cpu", "state": str(tmp_path)}
    north = create_site_from_node_config(config)
    assert (north.name, north.state_directory) == ("north", tmp_path)
    assert north.overrides == {"threads": 2, "device": "cpu"}
    assert create_site_from_node_config({"partition-id": 3}).name == "3"
    with pytest.raises(SettingsError, match="--node-config"):
        create_site_from_node_config({})


@pytest.mark.parametrize("name", ["adamw", "torch.optim.RMSprop"])
def test_an_optimizer_of_pytorch_is_accepted(name):
    settings = receive_settings(f"local.optimizer={name}", "local.steps=3")
    assert create_site("local.optimizer=my.Lion").apply_overrides(settings).local == settings.local


@pytest.mark.parametrize("name", ["my.Lion", "torch.optim.optimizer.warnings", "torch.optim.A.b"])
def test_another_optimizer_needs_the_site_s_own_setting(name):
    settings = receive_settings(f"local.optimizer={name}")
    with pytest.raises(ConfigRejectedError, match=f"local.optimizer={name}, which names code"):
        create_site().apply_overrides(settings)
    assert create_site(f"local.optimizer={name}").apply_overrides(settings).local.optimizer == name
