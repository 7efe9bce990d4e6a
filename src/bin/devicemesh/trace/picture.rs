//! One step as an SVG, with a row for each track of some ranks.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use super::file::{Category, Span, Trace};

const WIDTH: f64 = 960.0;
/// Where the rows' names end.
const LEFT: f64 = 170.0;
const ROW: f64 = 24.0;
/// The width of a letter, generously.
const LETTER: f64 = 6.5;

const COLOURS: [(&str, &str); 13] = [
    ("forward", "#a6cee3"),
    ("backward", "#6baed6"),
    ("optimizer", "#bcbddc"),
    ("wait", "#d9d9d9"),
    ("bubble", "#fb9a99"),
    ("vote", "#969696"),
    ("regroup", "#e31a1c"),
    ("serve", "#ffd92f"),
    ("heal", "#33a02c"),
    ("all_gather", "#a1d99b"),
    ("reduce_scatter", "#fdd0a2"),
    ("all_reduce", "#fd9d5c"),
    ("other", "#f4b6d2"),
];

/// Returns what the picture shows, in words, and the picture.
pub fn draw(
    trace: &Trace,
    ranks: &[usize],
    steps: Option<RangeInclusive<usize>>,
) -> Result<(String, String), String> {
    let spans = |rank: &usize| {
        trace.get(rank).map(Vec::as_slice).ok_or(format!("the trace has no rank {rank}"))
    };
    let drawn = ranks.iter().map(spans).collect::<Result<Vec<_>, _>>()?;
    let (what, windows) = windows(&drawn, steps)?;
    let from = windows.iter().map(|it| it.start).min().unwrap_or(0);
    let length = (windows.iter().map(|it| it.end).max().unwrap_or(0) - from).max(1);
    let x = |time: u64| {
        LEFT + (WIDTH - LEFT - 10.0) * time.saturating_sub(from).min(length) as f64 / length as f64
    };

    let (mut body, mut y, mut used) = (String::new(), 30.0, [false; COLOURS.len()]);
    for ((rank, spans), window) in ranks.iter().zip(drawn).zip(windows) {
        let (mut tracks, mut track_of_link) = (BTreeMap::<_, Vec<_>>::new(), None);
        let spans =
            spans.iter().filter(|span| span.end() > window.start && span.start < window.end);
        // Stages stand for their units, which would be too small to see.
        let has_stages = spans.clone().any(|span| span.category == Category::Stage);
        for span in spans.filter(|span| !has_stages || span.category != Category::Compute) {
            // Each epoch of an elastic run has a track of its own for its link.
            let is_link = span.args.group == "replicas";
            let track = if is_link { *track_of_link.get_or_insert(span.track) } else { span.track };
            tracks.entry(track).or_default().push(span);
        }
        for spans in tracks.into_values() {
            let name = if spans[0].category != Category::Collective {
                &format!("rank {rank}")
            } else {
                &spans[0].args.group
            };
            body += &text(LEFT - 8.0, y + 15.0, "end", &clipped(name, LEFT - 8.0));
            for span in spans {
                let colour = COLOURS
                    .iter()
                    .position(|(name, _)| span.name.starts_with(name))
                    .unwrap_or(COLOURS.len() - 1);
                used[colour] = true;
                body += &bar(span, x(span.start)..x(span.end()), y, COLOURS[colour].1);
            }
            y += ROW;
        }
        y += ROW / 2.0;
    }
    let mut left = LEFT;
    for ((name, colour), _) in COLOURS.iter().zip(used).filter(|(_, used)| *used) {
        body += &format!("<rect x='{left}' y='{y}' width='12' height='12' fill='{colour}'/>");
        body += &text(left + 16.0, y + 10.0, "start", name);
        left += 34.0 + LETTER * name.len() as f64;
    }
    let (title, height) =
        (text(LEFT, 18.0, "start", &format!("{what}, {:.1} ms", length as f64 / 1e3)), y + ROW);
    let frame = format!(
        "xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' font-family='sans-serif' font-size='11'"
    );
    Ok((
        what,
        format!(
            "<svg {frame}>\n<rect width='100%' height='100%' fill='white'/>\n{title}{body}</svg>\n"
        ),
    ))
}

/// What is to be drawn, in words, and the time of that for each rank.
fn windows(
    ranks: &[&[Span]],
    steps: Option<RangeInclusive<usize>>,
) -> Result<(String, Vec<Range<u64>>), String> {
    let several = steps.clone().filter(|steps| steps.start() < steps.end());
    // A replica that was lost has made fewer steps, so only one rank's count can serve for all.
    let counted = if several.is_some() { &ranks[..1] } else { ranks };
    let made = counted.iter().map(|spans| ends_of_steps(spans).count()).min().unwrap_or(0);
    let mut ends = steps.iter().flat_map(|steps| [*steps.start(), *steps.end()]);
    if let Some(step) = ends.find(|step| !(1..=made).contains(step)) {
        return Err(format!("there is no step {step}: those ranks have finished {made}"));
    }
    if let Some((first, last)) = several.map(RangeInclusive::into_inner) {
        let time = window(ranks[0], first).start..window(ranks[0], last).end;
        return Ok((format!("steps {first} to {last}"), vec![time; ranks.len()]));
    }
    let step = steps.map_or(made, |steps| *steps.start());
    let what = if step == 0 { "the whole run".into() } else { format!("step {step}") };
    Ok((what, ranks.iter().map(|spans| window(spans, step)).collect()))
}

fn ends_of_steps(spans: &[Span]) -> impl Iterator<Item = u64> {
    spans.iter().filter(|span| span.category == Category::Step).map(Span::end)
}

/// From the end of the step before. Step 0 is all of a run that has none.
fn window(spans: &[Span], step: usize) -> Range<u64> {
    let end_of = |step: usize| ends_of_steps(spans).nth(step.checked_sub(1)?);
    let start = end_of(step.saturating_sub(1)).unwrap_or(spans[0].start);
    start..end_of(step).or(spans.iter().map(Span::end).max()).unwrap_or(0).max(start)
}

fn bar(span: &Span, Range { start, end }: Range<f64>, y: f64, colour: &str) -> String {
    let (width, unit) = ((end - start).max(0.3), &span.args.unit);
    let label = if span.category == Category::Collective {
        unit
    } else {
        span.name.split_once(' ').map_or(&*span.name, |it| it.1)
    };
    let tip = escaped(&format!("{} {unit}: {:.3} ms", span.name, span.length as f64 / 1e3));
    let shape =
        format!("x='{start:.1}' y='{y}' width='{width:.1}' height='{}' fill='{colour}'", ROW - 3.0);
    // A stage's short label is its microbatch.
    let short = label.split(' ').next().filter(|_| span.category == Category::Stage);
    let fits = |label: &&str| LETTER * label.chars().count() as f64 <= width;
    let label = [label].into_iter().chain(short).find(fits).unwrap_or("");
    format!("<rect {shape} stroke='white' stroke-width='.4'><title>{tip}</title></rect>\n")
        + &text(start + width / 2.0, y + 15.0, "middle", label)
}

fn clipped(words: &str, width: f64) -> String {
    words.chars().take((width / LETTER) as usize).collect()
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    if words.is_empty() {
        String::new()
    } else {
        format!("<text x='{x:.1}' y='{y}' text-anchor='{anchor}'>{}</text>\n", escaped(words))
    }
}

/// For the inside of an element. XML has no way to write most control characters.
fn escaped(words: &str) -> String {
    let is_unfit = |letter: char| letter.is_control() || matches!(letter, '\u{fffe}' | '\u{ffff}');
    words
        .replace(is_unfit, "\u{fffd}")
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}
