//! The loss over the steps, as text and as SVG.

/// Each step with its loss, in order.
type Curve = Vec<(u64, f64)>;

#[derive(Default)]
pub struct Picture {
    pub training: Curve,
    pub validation: Curve,
}

/// The curves on a grid of columns. A point is a column, and a height from 0 to 1.
struct Scaled {
    steps: [u64; 2],
    losses: [f64; 2],
    training: Vec<(usize, f64)>,
    validation: Vec<(usize, f64)>,
}

impl Picture {
    /// Steps that share a column are averaged. There is nothing to draw before the first step.
    fn scaled(&self, columns: usize) -> Option<Scaled> {
        let steps @ [first, last] = [self.training.first()?.0, self.training.last()?.0];
        let column = |step: u64| {
            let share =
                step.saturating_sub(first) as f64 / last.saturating_sub(first).max(1) as f64;
            (share.min(1.0) * (columns - 1) as f64).round() as usize
        };
        let mut curves = [&self.training, &self.validation].map(|curve| {
            let mean = |points: &[(u64, f64)]| {
                (
                    column(points[0].0),
                    points.iter().map(|point| point.1).sum::<f64>() / points.len() as f64,
                )
            };
            let means = curve.chunk_by(|a, b| column(a.0) == column(b.0)).map(mean);
            Vec::from_iter(means.filter(|(_, loss)| loss.is_finite()))
        });
        let all = || curves.iter().flatten().map(|point| point.1);
        let losses @ [low, high] = [all().reduce(f64::min)?, all().reduce(f64::max)?];
        for (_, loss) in curves.iter_mut().flatten() {
            *loss = if high > low { (*loss - low) / (high - low) } else { 0.5 };
        }
        let [training, validation] = curves;
        Some(Scaled { steps, losses, training, validation })
    }

    /// A single step makes no curve.
    pub fn to_text(&self) -> Option<String> {
        const COLUMNS: usize = 60;
        const ROWS: usize = 9;

        let scaled = self.scaled(COLUMNS).filter(|_| self.training.len() > 1)?;
        let Scaled { steps: [first, last], losses: [low, high], training, validation } = scaled;
        let legend = if validation.is_empty() { "" } else { ", * in training and o in validation" };
        let mut grid = [[' '; COLUMNS]; ROWS];
        for (curve, mark) in [(training, '*'), (validation, 'o')] {
            for (column, height) in curve {
                grid[((1.0 - height) * (ROWS - 1) as f64).round() as usize][column] = mark;
            }
        }
        let rows = grid.iter().enumerate().map(|(row, marks)| {
            let label = match row {
                0 => format!("{high:.3}"),
                _ if row == ROWS - 1 => format!("{low:.3}"),
                _ => String::new(),
            };
            format!("{label:>7} |{}\n", String::from_iter(marks).trim_end())
        });
        let (rows, rule, half) = (String::from_iter(rows), "-".repeat(COLUMNS), COLUMNS / 2);
        Some(format!(
            "the loss{legend}:\n{rows}{:7} +{rule}\n{:9}{first:<half$}{last:>half$}",
            "", ""
        ))
    }

    pub fn to_svg(&self) -> Option<String> {
        const WIDTH: usize = 600;
        const HEIGHT: f64 = 280.0;

        let Scaled { steps: [first, last], losses: [low, high], training, validation } =
            self.scaled(WIDTH + 1)?;
        let mut svg = format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="-70 -40 700 360" font-family="sans-serif" font-size="13">
<rect x="-70" y="-40" width="700" height="360" fill="white"/>
<text x="0" y="300">{first}</text><text x="300" y="300" text-anchor="middle">step</text><text x="600" y="300" text-anchor="end">{last}</text>
"#
        );
        for share in [0.0, 0.25, 0.5, 0.75, 1.0] {
            let (y, loss) = (HEIGHT * (1.0 - share), low + share * (high - low));
            svg += &format!(
                r##"<path d="M0 {y}h{WIDTH}" stroke="#ddd"/><text x="-8" y="{y}" dy="4" text-anchor="end">{loss:.3}</text>"##
            );
        }
        let curves = [
            (training, "training loss", "#1f77b4", 0),
            (validation, "validation loss", "#d95f02", 110),
        ];
        for (curve, name, colour, left) in
            curves.into_iter().filter(|(curve, ..)| !curve.is_empty())
        {
            let points =
                Vec::from_iter(curve.iter().map(|(x, height)| (x, HEIGHT * (1.0 - height))));
            let line = String::from_iter(points.iter().map(|(x, y)| format!("{x},{y:.1} ")));
            svg += &format!("\n<g fill=\"{colour}\"><text x=\"{left}\" y=\"-16\">{name}</text>");
            svg += &format!(
                r#"<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>"#
            );
            if points.len() <= 60 {
                svg.extend(
                    points
                        .iter()
                        .map(|(x, y)| format!(r#"<circle cx="{x}" cy="{y:.1}" r="2.5"/>"#)),
                );
            }
            svg += "</g>";
        }
        Some(svg + "\n</svg>\n")
    }
}
