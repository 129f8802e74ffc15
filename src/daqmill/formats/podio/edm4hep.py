"""The types of EDM4hep 1.0 that a reconstruction makes, in the form of a podio data model."""

from typing import Any

_SCHEMA_VERSION = 6

# Each entry is a type followed by the names that have it, in the order of the C++ class.
_COMPONENTS = {
    "Vector2f": "float a b",
    "Vector3f": "float x y z",
    "Vector3d": "double x y z",
    "CovMatrix3f": "std::array<float,6> values",
    "CovMatrix4f": "std::array<float,10> values",
    "CovMatrix6f": "std::array<float,21> values",
    "TrackState": "int location; float D0 phi omega Z0 tanLambda time; Vector3f referencePoint; "
    "CovMatrix6f covMatrix",
}
_TRACKER_HIT = "uint64_t cellID; int type quality; float time eDep eDepError"
_DATATYPES = {
    "EventHeader": {
        "Members": "uint64_t eventNumber; uint32_t runNumber; uint64_t timeStamp; double weight",
        "VectorMembers": "double weights",
    },
    "RawCalorimeterHit": {"Members": "uint64_t cellID; int amplitude timeStamp"},
    "RawTimeSeries": {
        "Members": "uint64_t cellID; int quality; float time charge interval",
        "VectorMembers": "int adcCounts",
    },
    "TimeSeries": {
        "Members": "uint64_t cellID; float time interval",
        "VectorMembers": "float amplitude",
    },
    "CalorimeterHit": {
        "Members": "uint64_t cellID; float energy energyError time; Vector3f position; int type"
    },
    "TrackerHit3D": {"Members": f"{_TRACKER_HIT}; Vector3d position; CovMatrix3f covMatrix"},
    "TrackerHitPlane": {
        "Members": f"{_TRACKER_HIT}; Vector2f u v; float du dv; Vector3d position; "
        "CovMatrix3f covMatrix"
    },
    "Cluster": {
        "Members": "int type; float energy energyError; Vector3f position; "
        "CovMatrix3f positionError; float iTheta iPhi; Vector3f directionError",
        "VectorMembers": "float shapeParameters subdetectorEnergies",
        "OneToManyRelations": "Cluster clusters; CalorimeterHit hits",
    },
    "Track": {
        "Members": "int type; float chi2; int ndf Nholes",
        "VectorMembers": "int subdetectorHitNumbers subdetectorHoleNumbers; TrackState trackStates",
        "OneToManyRelations": "TrackerHit trackerHits; Track tracks",
    },
    "Vertex": {
        "Members": "uint32_t type; float chi2; int ndf; Vector3f position; CovMatrix3f covMatrix; "
        "int algorithmType",
        "VectorMembers": "float parameters",
        "OneToManyRelations": "ReconstructedParticle particles",
    },
    "ReconstructedParticle": {
        "Members": "int PDG; float energy; Vector3f momentum referencePoint; "
        "float charge mass goodnessOfPID; CovMatrix4f covMatrix",
        "OneToManyRelations": "Cluster clusters; Track tracks; ReconstructedParticle particles",
        "OneToOneRelations": "Vertex decayVertex",
    },
    "ParticleID": {
        "Members": "int type PDG algorithmType; float likelihood",
        "VectorMembers": "float parameters",
        "OneToOneRelations": "ReconstructedParticle particle",
    },
}


def _declarations(text: str) -> list[str]:
    groups = (group.split() for group in text.split(";"))
    return [
        f"{'edm4hep::' * kind[0].isupper()}{kind} {name}"
        for kind, *names in groups
        for name in names
    ]


EDM4HEP: dict[str, Any] = {
    "schema_version": _SCHEMA_VERSION,
    "components": {
        f"edm4hep::{name}": {"Members": _declarations(text)} for name, text in _COMPONENTS.items()
    },
    "datatypes": {
        f"edm4hep::{name}": {part: _declarations(text) for part, text in parts.items()}
        for name, parts in _DATATYPES.items()
    },
    "interfaces": {
        "edm4hep::TrackerHit": {"Types": ["edm4hep::TrackerHit3D", "edm4hep::TrackerHitPlane"]}
    },
}
