"""Each client's training, validation and test examples."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from workloads.partitions import (
    Partitions,
    create_validation_mask,
    keep_people_whole,
    split_test_examples,
)
from workloads.source import DataError
from workloads.workload import Workload


class ClientSplits:
    def __init__(
        self,
        workload: Workload,
        client_count: int | None,
        fraction: float,
        *,
        is_natural: bool,
        protects_people: bool = False,
    ) -> None:
        """Without a `client_count`, any client has all of the data, as on a site of its own.

        `protects_people` puts each person at one client, or each would spend its epsilon on them.
        """
        self._data, self._is_natural = workload.data, is_natural
        self.is_validation = create_validation_mask(self._data, fraction)
        self.partitions: Partitions | None = None
        if client_count is not None:
            self.partitions = workload.create_partitions(client_count)
            if protects_people and (person_ids := self._data.person_ids) is not None:
                self.partitions = keep_people_whole(self.partitions, person_ids)
        self.has_own_test_examples = is_natural and self._data.test_groups is not None
        self.names = [] if self.partitions is None else self.partitions.names

    @cached_property
    def _test_partitions(self) -> list[np.ndarray]:
        return split_test_examples(self._data, self.names, is_natural=self._is_natural)

    def get_train_indices(self, client: int, *, validation: bool = False) -> Tensor:
        if self.partitions is None:
            indices = np.arange(len(self._data.train))
        elif client < len(self.names):
            indices = self.partitions.get_indices(client)
        else:
            raise DataError(
                f"the built-in data is already shared among {len(self.names)} sites: "
                "a site that joins later needs data of its own"
            )
        return torch.from_numpy(indices[self.is_validation[indices] == validation])

    def get_test_indices(self, client: int) -> Tensor:
        if self.partitions is None:
            return torch.arange(len(self._data.test or ()))
        is_known = client < len(self.names)
        return torch.from_numpy(self._test_partitions[client] if is_known else np.arange(0))
