//! A flame graph as one SVG image, with the root on top so that a deep stack pushes nothing out of
//! sight. Opened on its own, it zooms and searches.

use std::io::{self, Write};

use stackloom_analysis::{Profile, Weight, text};
use stackloom_model::{FunctionKind, Tables, Trace, printable};

use crate::flame::Flame;

const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 10.0;
const TOP: usize = 58;
const ROW: usize = 17;
const CHARACTER_WIDTH: f64 = 6.7;
/// Boxes under this share of the width are left out.
const SMALLEST: f64 = 1e-4;

const STYLE: &str = "\
.stackloom text{font:11px ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace;fill:#1b1f27}\
.stackloom:not(:root){max-width:100%;height:auto}\
.stackloom .box rect{stroke:#fbfaf7;stroke-width:.4}\
.stackloom .title{font:600 15px system-ui,sans-serif}\
.stackloom .box{cursor:pointer}.stackloom .box text{pointer-events:none}\
.stackloom .box:hover rect{stroke:#1b1f27}.stackloom .found rect{fill:#e879f9}\
.stackloom .python text{font-weight:700}.stackloom .kernel text{font-style:italic}";

pub fn write(out: &mut dyn Write, profile: &Profile, trace: &Trace) -> io::Result<()> {
    let mut flame = Flame::default();
    let (own, unit) = add(&mut flame, profile, &trace.tables);
    let what = match profile.weight {
        Weight::Cpu => "CPU time",
        Weight::OffCpu => "Off-CPU time",
        Weight::Wall => "Wall time",
    };
    let title = match trace.header.command.as_str() {
        "" => what.into(),
        command => format!("{what} of {command}"),
    };
    Graph { flame: &flame, totals: flame.totals(&own), before: None, unit }.write(out, &title)
}

/// The shape of `after`, red where a call's time grew since `before` and blue where it shrank.
pub fn write_difference(
    out: &mut dyn Write,
    before: (&Profile, &Tables),
    after: (&Profile, &Tables),
    title: &str,
) -> io::Result<()> {
    let mut flame = Flame::default();
    let (before, _) = add(&mut flame, before.0, before.1);
    let (after, unit) = add(&mut flame, after.0, after.1);
    let before = Some(flame.totals(&before));
    Graph { flame: &flame, totals: flame.totals(&after), before, unit }.write(out, title)
}

/// Weighs by time, unless the samples count something else.
fn add(flame: &mut Flame, profile: &Profile, tables: &Tables) -> (Vec<u64>, fn(u64) -> String) {
    if profile.total_nanos() > 0 {
        (flame.add(profile, tables, |row| row.nanos), text::duration)
    } else {
        let samples = |count| format!("{} samples", text::count(count));
        (flame.add(profile, tables, |row| row.count), samples)
    }
}

struct Graph<'a> {
    flame: &'a Flame,
    totals: Vec<u64>,
    before: Option<Vec<u64>>,
    unit: fn(u64) -> String,
}

impl Graph<'_> {
    fn write(&self, out: &mut dyn Write, title: &str) -> io::Result<()> {
        let whole = self.totals[0].max(1) as f64;
        let (mut boxes, mut next_left) = (Vec::new(), vec![0.0]);
        for (node, depth) in self.flame.walk() {
            let (left, share) = (next_left[depth], self.totals[node] as f64 / whole);
            next_left.truncate(depth);
            next_left.extend([left + share, left]);
            if share >= SMALLEST {
                boxes.push((node, depth, left, share));
            }
        }
        let rows = boxes.iter().map(|shown| shown.1 + 1).max().unwrap_or(1);
        let height = TOP + rows * ROW + 10;
        writeln!(
            out,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" class=\"stackloom\" width=\"{WIDTH}\" \
             height=\"{height}\" \
             viewBox=\"0 0 {WIDTH} {height}\">\n<style>{STYLE}</style>\n\
             <rect width=\"{WIDTH}\" height=\"{height}\" fill=\"#fbfaf7\"/>\n\
             <text class=\"title\" x=\"{MARGIN}\" y=\"22\">{}</text>",
            escape(&fitted(title, 900.0))
        )?;
        self.write_legend(out)?;
        if boxes.is_empty() {
            writeln!(out, "<text x=\"{MARGIN}\" y=\"{}\">No samples.</text>", TOP + 12)?;
        }
        for (node, depth, left, share) in boxes {
            let label = self.flame.label(node);
            let (x, width) =
                (MARGIN + left * (WIDTH - 2.0 * MARGIN), share * (WIDTH - 2.0 * MARGIN));
            let y = TOP + depth * ROW;
            let (class, corner) = match label.kind {
                Some(FunctionKind::Python) => ("python", 5),
                Some(FunctionKind::Kernel) => ("kernel", 0),
                _ => ("native", 0),
            };
            writeln!(
                out,
                "<g class=\"box {class}\" data-at=\"{left:.7} {share:.7} {depth}\" \
                 data-name=\"{name}\"><title>{name} ({})</title>\
                 <rect x=\"{x:.2}\" y=\"{y}\" width=\"{width:.2}\" height=\"{}\" rx=\"{corner}\" \
                 fill=\"{}\"/><text x=\"{:.2}\" y=\"{}\">{}</text></g>",
                self.amount(node, share),
                ROW - 1,
                self.fill(node),
                x + 4.0,
                y + 12,
                escape(&fitted(&label.text, width)),
                name = escape(&label.text),
            )?;
        }
        writeln!(out, "<script>//<![CDATA[\n{}//]]></script>\n</svg>", include_str!("svg.js"))
    }

    fn write_legend(&self, out: &mut dyn Write) -> io::Result<()> {
        let kinds = [
            ("python", "Python", 5, colour(Some(FunctionKind::Python), 0)),
            ("native", "native", 0, colour(Some(FunctionKind::Native), 0)),
            ("kernel", "kernel", 0, colour(Some(FunctionKind::Kernel), 0)),
        ];
        let changes = [("", "grew", 0, shade(1.0)), ("", "shrank", 0, shade(-1.0))];
        let entries = if self.before.is_some() { &changes[..] } else { &kinds[..] };
        for (index, (class, name, corner, fill)) in entries.iter().enumerate() {
            let x = MARGIN + 64.0 * index as f64;
            writeln!(
                out,
                "<g class=\"{class}\"><rect x=\"{x}\" y=\"32\" width=\"58\" height=\"16\" \
                 rx=\"{corner}\" fill=\"{fill}\"/><text x=\"{}\" y=\"44\">{name}</text></g>",
                x + 8.0
            )?;
        }
        let x = WIDTH - MARGIN;
        writeln!(out, "<text class=\"search\" x=\"{x}\" y=\"44\" text-anchor=\"end\"/>")
    }

    fn amount(&self, node: usize, share: f64) -> String {
        let now = format!("{}, {:.2}%", (self.unit)(self.totals[node]), 100.0 * share);
        match &self.before {
            Some(before) => format!("{now}; before: {}", (self.unit)(before[node])),
            None => now,
        }
    }

    fn fill(&self, node: usize) -> String {
        let label = self.flame.label(node);
        let Some(before) = &self.before else {
            return colour(label.kind, label.text.bytes().fold(0, u8::wrapping_add));
        };
        let (before, now) = (before[node] as f64, self.totals[node] as f64);
        shade((now - before) / now.max(before))
    }
}

/// `variety` tells neighbours of one kind apart.
fn colour(kind: Option<FunctionKind>, variety: u8) -> String {
    let (hue, saturation) = match kind {
        Some(FunctionKind::Python) => (205, 75),
        Some(FunctionKind::Native) => (36, 90),
        Some(FunctionKind::Kernel) => (135, 40),
        None => return "#d9dbe0".into(),
    };
    format!("hsl({},{saturation}%,{}%)", hue + u32::from(variety % 11), 72 + variety % 7)
}

/// From blue at -1 through grey to red at 1.
fn shade(change: f64) -> String {
    let (hue, strength) = (if change > 0.0 { 4 } else { 215 }, change.abs());
    format!("hsl({hue},{:.0}%,{:.0}%)", (strength * 300.0).min(90.0), 90.0 - 24.0 * strength)
}

fn fitted(text: &str, width: f64) -> String {
    let room = ((width - 6.0) / CHARACTER_WIDTH) as usize;
    match text.chars().nth(room) {
        None => text.into(),
        Some(_) if room < 3 => String::new(),
        Some(_) => text.chars().take(room - 1).chain(['…']).collect(),
    }
}

fn escape(text: &str) -> String {
    let text = printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    // XML cannot hold these two, even as references.
    text.replace('"', "&quot;").replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
