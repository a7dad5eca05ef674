import poptorch

import popdist


class Options(poptorch.Options):
    def __init__(self, ipus_per_replica):
        super().__init__()
        self.values.update(replicationFactor=popdist.getNumLocalReplicas(), ipus_per_replica=ipus_per_replica)

    def replicationFactor(self, replication_factor):
        raise RuntimeError("poprun sets the replication factor")
