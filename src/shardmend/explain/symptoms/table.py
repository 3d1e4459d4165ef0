"""All symptoms, by the heading under which they are listed and by id."""

from shardmend.explain.symptoms import checkpoints, loss, memory, ranks, results, speed, startup

AREAS = {
    "Start-up": startup.SYMPTOMS,
    "Memory": memory.SYMPTOMS,
    "NaN and the loss": loss.SYMPTOMS,
    "Speed": speed.SYMPTOMS,
    "Several GPUs": ranks.SYMPTOMS,
    "Checkpoints": checkpoints.SYMPTOMS,
    "Wrong results": results.SYMPTOMS,
}
SYMPTOMS = {symptom.id: symptom for symptoms in AREAS.values() for symptom in symptoms}
