"""One rank's engine, and its dealings with SGLang's bootstrap server."""

from __future__ import annotations

import dataclasses
import logging
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import requests
from sglang.srt import runtime_context as context
from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.disaggregation.base.conn import BaseKVManager
from sglang.srt.disaggregation.common.conn import PrefillServerInfo
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.environ import envs
from sglang.srt.utils.network import get_local_ip_auto

from .._errors import Error, InvalidError, LinkError
from .._group import Group
from .._layout import Layout
from .._serving import (
    Groups,
    join_address,
    open_engine,
    public_address,
    read_settings,
    split_address,
    uniform_heads,
)
from . import NAME
from ._segments import Rank, Segments
from ._stages import Stages

if TYPE_CHECKING:
    from ._rooms import Receiver

logger = logging.getLogger("kvferry.sglang")
_HTTP_SECONDS = 5.0
_REGISTER_SECONDS = 60.0


class Manager(BaseKVManager):
    deferred_bootstrap = None  # SGLang reads it

    def __init__(
        self, args: Any, disaggregation_mode: Any, server_args: Any, is_mla_backend: bool = False
    ) -> None:
        _refuse_unsupported(args)
        parallel = self._parallel = context.get_parallel()
        self.kv_args = args
        self.bootstrap_timeout = float(envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get())
        self.waiting_timeout = float(envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get())
        self.prefill_info_table: dict[str, Any] = {}
        self._addresses: dict[tuple[str, int], list[str]] = {}
        self._executor = ThreadPoolExecutor(16, "kvferry-http")
        system_rank = args.system_dp_rank or 0
        self.dp_rank = parallel.attn_dp_rank if parallel.dp_size == 1 else system_rank
        # The first rank's choice holds, as it does for the bootstrap server's port.
        replica, self._bootstrap_port = parallel.world_group.broadcast_object(
            (uuid.uuid4().hex, context.get_disagg().disaggregation_bootstrap_port), src=0
        )
        ranks = parallel.attn_tp_size * parallel.pp_size
        self._rank = args.pp_rank * parallel.attn_tp_size + parallel.attn_tp_rank
        layout = Layout(
            context.get_serving().served_model_name,
            self._rank,
            ranks,
            f"{replica}/{self.dp_rank}",
            context_ranks=parallel.attn_cp_size * parallel.attn_dcp_size,
        )
        self.segments = Segments(layout, args, _describe_rank(args, server_args, is_mla_backend))
        settings = read_settings()
        if args.ib_device and args.ib_device.replace(",", "").replace("_", "").isalnum():
            settings.setdefault("devices", args.ib_device)
        prefill = disaggregation_mode.value == "prefill"
        host = context.get_serving().host if prefill else "127.0.0.1"
        self.engine = open_engine(layout, settings, host, self.dp_rank * ranks + self._rank)
        self._groups = Groups(self.engine, self.bootstrap_timeout + self.waiting_timeout)
        self.stages = Stages(self.engine, parallel) if prefill and parallel.pp_size > 1 else None
        logger.info("kvferry rank %d of %d listens on %s", self._rank, ranks, self.engine.address)
        if prefill:
            self.register_to_bootstrap()

    # Prefill.

    def register_to_bootstrap(self) -> None:
        parallel, serving = self._parallel, context.get_serving()
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(serving.host, serving.host)
        if parallel.dist_init_addr:
            host = split_address(parallel.dist_init_addr)[0]
        own_host, own_port = split_address(public_address(self.engine, get_local_ip_auto))
        shared = ("attn_tp", "attn_cp", "attn_dp")
        route = {
            **{f"{name}_size": getattr(parallel, f"{name}_size") for name in shared},
            **{f"{name}_rank": getattr(parallel, f"{name}_rank") for name in shared},
            "pp_size": parallel.pp_size,
            "pp_rank": self.kv_args.pp_rank,
            "system_dp_size": parallel.dp_size,
            "system_dp_rank": self.kv_args.system_dp_rank or 0,
            "rank_ip": own_host,
            "rank_port": own_port,
            "page_size": self.kv_args.page_size,
            "kv_cache_dtype": self.kv_args.kv_cache_dtype_str,
            "transfer_backend": NAME,
            "load_balance_method": parallel.load_balance_method,
            "prefill_http_port": serving.port,
        }
        self._bootstrap_address = join_address(host, self._bootstrap_port)
        deadline = time.monotonic() + _REGISTER_SECONDS
        while True:
            try:
                _call("PUT", self._bootstrap_address, "route", json=route)
                return
            except LinkError:  # another process starts that server
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)

    def announce(self, room: int) -> None:
        """Lets decode find the DP rank that has a room, unless the room's number tells."""
        parallel = self._parallel
        if parallel.num_dp_ranks == 1:
            return
        if (
            parallel.load_balance_method != "follow_bootstrap_room"
            or envs.SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK.get()
        ):
            entry = {"bootstrap_room": room, "dp_rank": self.dp_rank}
            _call("POST", self._bootstrap_address, "register_dp_rank", json=entry)
        elif room % parallel.num_dp_ranks != self.dp_rank:
            raise InvalidError(
                f"room {room} came to DP rank {self.dp_rank}, where decode will not look; "
                "set SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK=1"
            )

    # Decode.

    def try_ensure_parallel_info(self, bootstrap_addr: str) -> bool:
        if bootstrap_addr not in self.prefill_info_table:
            try:
                self._fetch_info(bootstrap_addr)
            except Error as error:
                logger.warning("%s", error)
        return bootstrap_addr in self.prefill_info_table

    def should_verify_kv_checksum(self, bootstrap_addr: str) -> bool:
        info, parallel = self.prefill_info_table[bootstrap_addr], self._parallel
        return (info.attn_tp_size, info.pp_size) == (parallel.attn_tp_size, parallel.pp_size)

    def group(self, bootstrap_addr: str, dp_rank: int) -> Group:
        """The links to a prefill replica, whose addresses change when it restarts."""
        key = (bootstrap_addr, dp_rank)
        if key not in self._addresses or _is_down(self._groups.get(self._addresses[key])):
            info = self._fetch_info(bootstrap_addr)
            routes = [
                _route(bootstrap_addr, dp_rank, 0, tp_rank, pp_rank)
                for pp_rank in range(info.pp_size)
                for tp_rank in range(info.attn_tp_size)
            ]
            self._addresses[key] = [join_address(r["rank_ip"], r["rank_port"]) for r in routes]
        return self._groups.get(self._addresses[key])

    def submit_prefill_recompute(self, kv_receiver: Receiver, payload: dict[str, Any]) -> None:
        """Asks prefill again for a request that decode had to retract."""
        if self._rank == 0:
            self._executor.submit(self._recompute, kv_receiver, payload)

    def _ensure_prefill_recompute_executor(self) -> ThreadPoolExecutor:
        """SGLang runs its queries for DP ranks here."""
        return self._executor

    def _recompute(self, receiver: Receiver, payload: dict[str, Any]) -> None:
        port = self.prefill_info_table[receiver.bootstrap_addr].prefill_http_port
        address = join_address(split_address(receiver.bootstrap_addr)[0], port)
        try:
            _call("POST", address, "generate", self.waiting_timeout, json=payload)
        except Error as error:
            receiver.fail(error)

    def _fetch_info(self, bootstrap_addr: str) -> Any:
        answer = _route(bootstrap_addr, -1, -1, -1, -1)
        if answer.get("transfer_backend") != NAME:
            raise InvalidError(
                f"the prefill server at {bootstrap_addr!r} uses the transfer backend "
                f"{answer.get('transfer_backend')!r}; expected {NAME!r}"
            )
        known = {field.name for field in dataclasses.fields(PrefillServerInfo)}
        info = PrefillServerInfo(**{name: answer[name] for name in known & answer.keys()})
        self.prefill_info_table[bootstrap_addr] = info
        return info


def _refuse_unsupported(args: Any) -> None:
    disagg = context.get_disagg()
    unsupported = {
        "--enable-unified-memory": context.get_memory().enable_unified_memory,
        "--enable-kv-cache-sharding": context.get_parallel().enable_kv_cache_sharding,
        "--disaggregation-decode-allocation-policy prefill_complete": (
            disagg.disaggregation_decode_allocation_policy == "prefill_complete"
        ),
        "SGLANG_DISAGG_STAGING_BUFFER": envs.SGLANG_DISAGG_STAGING_BUFFER.get(),
        "a model with compressed KV": args.mla_compression_ratios,
    }
    for name, present in unsupported.items():
        if present:
            raise InvalidError(f"the kvferry transfer backend does not work with {name}")


def _describe_rank(args: Any, server_args: Any, mla: bool) -> Rank:
    parallel, model = context.get_parallel(), model_config_of(server_args)
    dtype = args.kv_cache_dtype_str
    layers = model.num_hidden_layers
    first = get_pp_indices(layers, args.pp_rank, parallel.pp_size)[0]

    def count_before(ids: list[int] | None) -> int:
        # Where SGLang keeps full and window layers apart, it numbers each kind by itself.
        return int(first) if ids is None else sum(layer < first for layer in ids)

    def known(heads: int) -> int | None:
        # On CPU, SGLang gives the spare ranks empty heads where a GPU has replicas.
        padded = context.get_device().device == "cpu" and heads % parallel.attn_tp_size
        return None if padded else uniform_heads(heads, model.hf_text_config)

    return Rank(
        tp=(parallel.attn_tp_rank, parallel.attn_tp_size),
        state_tp=(context.linear_attn_tp_rank(), context.linear_attn_tp_size()),
        layers=layers,
        heads=known(model.get_total_num_kv_heads()),
        window_heads=known(model.get_swa_num_kv_heads(1)),
        format=str(model.dtype).removeprefix("torch.") if dtype == "auto" else dtype,
        mla=mla,
        packed="fp4" in dtype or envs.SGLANG_AITER_KV_CACHE_LAYOUT.get().lower() != "nhd",
        last_stage=args.pp_rank == parallel.pp_size - 1,
        first_layer=count_before(model.full_attention_layer_ids),
        first_window_layer=count_before(model.swa_attention_layer_ids),
    )


def _is_down(group: Group) -> bool:
    try:
        group.wait(0)
    except LinkError:
        return True
    except (Error, TimeoutError):
        pass  # the transfer will tell
    return False


def _route(address: str, *ranks: int) -> Any:
    names = ("prefill_dp_rank", "prefill_cp_rank", "target_tp_rank", "target_pp_rank")
    response = _call("GET", address, "route", params=dict(zip(names, ranks)))
    try:
        return response.json()
    except ValueError:
        raise LinkError(f"{address!r} is not a bootstrap server: it gave no JSON") from None


def _call(method: str, address: str, path: str, seconds: float = _HTTP_SECONDS, **more: Any) -> Any:
    try:
        response = requests.request(method, f"http://{address}/{path}", timeout=seconds, **more)
        response.raise_for_status()
    except requests.RequestException as error:
        raise LinkError(f"{method} /{path} at {address!r} failed: {error}") from error
    return response
