//! The form in which commands get their answers.

use bytes::Bytes;
use serde::Serialize;

pub fn json(report: &impl Serialize) -> anyhow::Result<Bytes> {
    Ok(serde_json::to_vec(report)?.into())
}
