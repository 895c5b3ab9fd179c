"""A folder's `prepared` part: its graphs and calibration tables, which go on from one build to the next."""

import hashlib
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from aeroedge.compiler.graph_maker import MadeGraph
from aeroedge.compiler.int8.table import CalibrationTable, table_bytes
from aeroedge.core.contract import Contract
from aeroedge.core.errors import EngineError
from aeroedge.core.manifest import PREPARED, TABLE, EngineFolder
from aeroedge.core.prepared import GraphKind, Preparation, PreparedGraph


class Store:
    def __init__(self, draft: Path) -> None:
        self._draft = draft
        self.preparations: dict[Contract, Preparation] = {}
        self.tables: list[str] = []  # file names, the latest last
        (draft / PREPARED).mkdir()

    def carry_over(self, folder: EngineFolder, model_sha256: str, skips_damage: bool) -> None:
        """Take all of an earlier folder's tables, and its graphs if they are of this model."""
        manifest = folder.manifest
        may_be_damaged = (EngineError,) if skips_damage else ()
        # Before version 4 there was only the table in use.
        for name in manifest.tables or [TABLE] * (TABLE in manifest.sha256):
            with suppress(*may_be_damaged):
                self._add_table(folder.file(name).read_bytes())
        if manifest.model_sha256 != model_sha256:
            return
        if not manifest.request and manifest.busiest_cells:
            plain = manifest.contract.plain()
            self.preparations[plain] = Preparation(contract=plain, busiest_cells=manifest.busiest_cells)
        for preparation in manifest.preparations:
            with suppress(*may_be_damaged):
                for graph in preparation.graphs:
                    if not graph.refusal:
                        shutil.copyfile(folder.file(graph.file), self.path_of(graph.file))
                self.preparations[preparation.contract] = preparation

    def path_of(self, file: str) -> Path:
        return self._draft / file

    def preparation(self, contract: Contract) -> Preparation:
        return self.preparations.get(contract) or Preparation(contract=contract)

    def update(self, contract: Contract, **fields: object) -> None:
        self.preparations[contract] = msgspec.structs.replace(self.preparation(contract), **fields)

    def write_graph(self, made: MadeGraph) -> None:
        self.path_of(made.record.file).write_bytes(made.model.SerializeToString())

    def record_graph(self, contract: Contract, graph: PreparedGraph) -> None:
        """It takes the place of an earlier one of its kind."""
        by_kind = {GraphKind.of(one): one for one in (*self.preparation(contract).graphs, graph)}
        self.update(contract, graphs=tuple(by_kind.values()))

    def add_table(self, table: CalibrationTable) -> str:
        return self._add_table(table_bytes(table))

    def tables_for(self, tie: str) -> list[str]:
        """Those of one model, size and preprocessing, the latest first."""
        return [name for name in reversed(self.tables) if name.startswith(_table_prefix(tie))]

    def make_latest(self, table_file: str) -> None:
        self.tables = [*(name for name in self.tables if name != table_file), table_file]

    def drop_unrecorded(self) -> None:
        graphs = [graph for one in self.preparations.values() for graph in one.graphs if not graph.refusal]
        recorded = {self.path_of(name) for name in (*self.tables, *(graph.file for graph in graphs))}
        for path in set(self.path_of(PREPARED).iterdir()) - recorded:
            path.unlink()
        if not recorded:
            self.path_of(PREPARED).rmdir()

    def _add_table(self, contents: bytes) -> str:
        tie = msgspec.json.decode(contents)["model_sha256"]
        name = f"{_table_prefix(tie)}{hashlib.sha256(contents).hexdigest()[:12]}.json"
        self.path_of(name).write_bytes(contents)
        self.make_latest(name)
        return name


def _table_prefix(tie: str) -> str:
    return f"{PREPARED}/table-{tie[:12]}-"
