//! How much communication was hidden, how fast each group was, and who kept the others waiting.

use std::collections::BTreeMap;
use std::fmt;

use super::file::{Category, Span, Trace};
use crate::amounts::show;

/// Times are in microseconds.
#[derive(Default)]
pub struct Summary<'a> {
    /// Summed over the ranks.
    communicating: f64,
    hidden: f64,
    in_stages: f64,
    in_bubbles: f64,
    is_cut_short: bool,
    /// How long each rank that has been healed spent on that.
    healed: Vec<(usize, f64)>,
    /// How long each rank was held up, least first.
    waits: Vec<(u64, usize)>,
    /// By the group's name and the kind of call.
    traffic: BTreeMap<[&'a str; 2], Traffic>,
}

#[derive(Default)]
struct Traffic {
    calls: usize,
    bytes: f64,
    time: f64,
}

impl<'a> Summary<'a> {
    pub fn of(trace: &'a Trace) -> Self {
        let (mut summary, mut calls) = (Self::default(), BTreeMap::<_, &Span>::new());
        // A rank that died early has had less time to wait in.
        let lasted =
            |spans: &Vec<Span>| spans.iter().map(Span::end).max().unwrap_or(0) - spans[0].start;
        let shortest = trace.values().map(lasted).min().unwrap_or(0);
        for (&rank, spans) in trace {
            let early =
                &spans[..spans.partition_point(|span| span.start - spans[0].start <= shortest)];
            summary.is_cut_short |= spans.iter().any(|span| span.category == Category::Full);
            summary.communicating += time_when(spans, |[_, _, communicates]| communicates) as f64;
            summary.hidden += time_when(spans, |now| now == [true, false, true]) as f64;
            let time_in = |is_one: fn(&&Span) -> bool| {
                spans.iter().filter(is_one).map(|it| it.length as f64).sum::<f64>()
            };
            summary.in_stages += time_in(|span| span.category == Category::Stage);
            summary.in_bubbles +=
                time_in(|span| span.category == Category::Wait && span.name == "bubble");
            let healing = time_in(|span| span.category == Category::Wait && span.name == "heal");
            summary.healed.extend((healing > 0.0).then_some((rank, healing)));
            summary.waits.push((time_when(early, |[_, waits, _]| waits), rank));
            // The member who comes last waits for nobody, so its time is that of the call itself.
            for span in spans.iter().filter(|span| span.category == Category::Collective) {
                let call = &span.args;
                let briefest = calls
                    .entry((
                        call.job,
                        &call.group,
                        call.first_rank,
                        call.number,
                        &span.name,
                        &call.unit,
                    ))
                    .or_insert(span);
                *briefest = std::cmp::min_by_key(*briefest, span, |it| it.length);
            }
        }
        summary.waits.sort_unstable();
        for span in calls.into_values() {
            let traffic = summary.traffic.entry([&span.args.group, &span.name]).or_default();
            traffic.calls += 1;
            traffic.bytes += span.args.bytes as f64;
            traffic.time += span.length as f64;
        }
        summary
    }

    /// The others wait for it, so it waits least.
    pub fn slowest(&self) -> usize {
        self.waits[0].1
    }
}

/// How long `holds` of whether the rank computes, is held up, and communicates.
fn time_when(spans: &[Span], holds: fn([bool; 3]) -> bool) -> u64 {
    let mut edges = Vec::from_iter(
        spans.iter().flat_map(|span| [(span.start, 1, span), (span.end(), -1, span)]),
    );
    edges.sort_by_key(|&(time, ..)| time);
    let (mut open, mut last, mut total) = ([0; 3], 0, 0);
    for (time, change, span) in edges {
        total += if holds(open.map(|count| count > 0)) { time - last } else { 0 };
        let computes = matches!(span.category, Category::Compute | Category::Step);
        for (count, is) in
            open.iter_mut().zip([computes, span.holds_up(), span.category == Category::Collective])
        {
            *count += if is { change } else { 0 };
        }
        last = time;
    }
    total
}

impl fmt::Display for Summary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ranks, ms) = (self.waits.len(), |micros: u64| micros as f64 / 1e3);
        let (each, share) = (
            self.communicating / ranks as f64 / 1e3,
            100.0 * self.hidden / self.communicating.max(1.0),
        );
        writeln!(
            f,
            "each of {ranks} ranks communicated for {each:.1} ms on average, and {share:.0}% of that was hidden behind compute"
        )?;
        if self.in_stages > 0.0 {
            let share = 100.0 * self.in_bubbles / self.in_stages;
            writeln!(
                f,
                "the pipeline's bubble was {share:.0}% of the time that its stages computed"
            )?;
        }
        if let Some((rank, time)) = self.healed.iter().max_by(|a, b| a.1.total_cmp(&b.1)) {
            let (ranks, time) = (self.healed.len(), time / 1e3);
            writeln!(
                f,
                "{ranks} of them took the run's state from another replica, which took rank {rank} longest: {time:.1} ms"
            )?;
        }
        if self.is_cut_short {
            writeln!(f, "the job ran on after the trace was full")?;
        }
        if let [(least, slowest), others @ ..] = &self.waits[..]
            && let Some(&(usual, _)) = others.get(others.len() / 2)
        {
            let [least, usual] = [*least, usual].map(ms);
            writeln!(
                f,
                "the slowest is rank {slowest}: it waited {least:.1} ms, and the others a median of {usual:.1} ms"
            )?;
        }
        writeln!(
            f,
            "\n{:20} {:15} {:>7} {:>11} {:>13}",
            "group", "collective", "calls", "size", "bandwidth"
        )?;
        for (names, Traffic { calls, bytes, time }) in &self.traffic {
            let [group, kind] = names.map(|name| name.escape_debug().to_string());
            let (size, speed) = (show(*bytes), show(bytes / time.max(1.0) * 1e6) + "/s");
            writeln!(f, "{group:20} {kind:15} {calls:7} {size:>11} {speed:>13}")?;
        }
        writeln!(f)
    }
}
