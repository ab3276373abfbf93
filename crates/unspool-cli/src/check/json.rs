//! What `check --json` prints.

use serde_json::{Map, Value, json};
use unspool::{End, Verdict};
use unspool_perf::{Audit, CodePlace, Recording};

use super::size::{SHARES, flag};
use super::{Generated, Unnamed};
use crate::text::seconds;

pub fn json(
    audit: &Audit,
    generated: &Generated,
    unnamed: &Unnamed,
    recording: &Recording,
) -> Value {
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let place = |place: &CodePlace| {
        let offset = place.dso_offset().map(|offset| format!("{offset:#x}"));
        json!({"binary": String::from_utf8_lossy(place.dso()), "offset": offset, "function": place.function()})
    };
    let ends: Map<_, _> = End::ALL
        .iter()
        .map(|&end| (end.name().into(), audit.ends(end).into()))
        .collect();
    let calls: Map<_, _> = Verdict::ALL
        .iter()
        .map(|&verdict| (verdict.name().into(), audit.calls(verdict).into()))
        .collect();
    let blame = End::ALL.iter().flat_map(|&end| {
        audit.functions_to_blame(end).into_iter().map(move |(at, samples)| {
            json!({"end": end.name(), "binary": String::from_utf8_lossy(at.dso()), "function": at.function(), "samples": samples})
        })
    });
    let sizes = SHARES.map(|percent| {
        let size = audit.snapshot_size(f64::from(percent) / 100.0);
        let size = size.map(|size| json!({"bytes": size.bytes(), "lower_bound": size.is_lower_bound(), "flag": flag(size, percent, audit, recording)}));
        (format!("p{percent}"), Value::from(size))
    });
    let mismatches = audit.mismatches().into_iter().map(|mismatch| {
        json!({
            "site": place(mismatch.site()),
            "target": mismatch.target().map(place),
            "callee": place(mismatch.callee()),
            "count": mismatch.count(),
            "time": mismatch.time().map(seconds),
        })
    });
    let problems = recording.session().binaries().problems();
    let missing = problems.iter().map(|problem| {
        let tried: Value = problem.attempts().iter().map(|at| json!({"place": at.place(), "reason": at.reason()})).collect();
        let identity = problem.identity();
        json!({"binary": text(identity.path()), "build_id": identity.build_id().map(ToString::to_string), "tried": tried})
    });
    let stats = recording.session().stats();
    json!({
        "samples": audit.samples(),
        "ends": ends,
        "calls": calls,
        "blame": blame.collect::<Value>(),
        "snapshot_size": Map::from_iter(sizes),
        "cut_by_untouched_page": audit.cut_by_untouched_page(),
        "mismatches": mismatches.collect::<Value>(),
        "generated": generated.json(),
        "names": unnamed.json(),
        "interpreters": generated.interpreters.json(),
        "missing_python_frames": generated.interpreters.missing,
        "missing_binaries": missing.collect::<Value>(),
        "lost_records": stats.lost_records(),
        "replaced_mappings": stats.replaced_mappings(),
        "warnings": recording.warnings().iter().map(ToString::to_string).chain(recording.session().binaries().warnings()).collect::<Value>(),
    })
}
