//! The spans of what the caller's thread does.

use super::{Params, Pass};
use crate::mesh::DeviceMesh;
use crate::trace::Span;

pub(crate) fn compute<'a>(mesh: &'a DeviceMesh, pass: Pass, params: &Params) -> Span<'a> {
    let span = tracing::debug_span!("compute", rank = mesh.rank(), ?pass, units = ?params);
    let verb = if pass == Pass::Backward { "backward" } else { "forward" };
    let name = || format!("{verb} {}", Vec::from_iter(params.unit_names()).join(", "));
    Span::on_compute_track(mesh.world(), span, mesh.device(), "compute", name)
}

pub(crate) fn step(mesh: &DeviceMesh) -> Span<'_> {
    let span = tracing::debug_span!("step", rank = mesh.rank());
    Span::on_compute_track(mesh.world(), span, mesh.device(), "step", || "optimizer".into())
}

pub(super) fn wait<'a>(mesh: &'a DeviceMesh, name: &'static str) -> Span<'a> {
    let span = tracing::debug_span!("wait", rank = mesh.rank());
    Span::on_compute_track(mesh.world(), span, mesh.device(), "wait", || name.into())
}
