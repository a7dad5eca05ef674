"""Stands in for popdist. A test plays poprun by setting Open MPI's variables and POPDIST_NUM_TOTAL_REPLICAS."""

import os

initialised = False


def isPopdistEnvSet():
    return "POPDIST_NUM_TOTAL_REPLICAS" in os.environ


def init():
    global initialised
    initialised = True


def _number(name):
    assert initialised, "popdist.init() has not been called"
    return int(os.environ[name])


def getInstanceIndex():
    return _number("OMPI_COMM_WORLD_RANK")


def getNumInstances():
    return _number("OMPI_COMM_WORLD_SIZE")


def getNumTotalReplicas():
    return _number("POPDIST_NUM_TOTAL_REPLICAS")


def getNumLocalReplicas():
    return getNumTotalReplicas() // getNumInstances()
