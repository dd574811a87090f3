"""Stands in for poprun's record of the instances. A test may change it."""

INDEX = 0
COUNT = 1


def getInstanceIndex():
    return INDEX


def getNumInstances():
    return COUNT


def isPopdistEnvSet():
    return COUNT > 1
