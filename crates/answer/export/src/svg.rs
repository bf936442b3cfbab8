//! A flame graph as one SVG image, with the root on top so that a deep stack pushes nothing out of
//! sight. Opened on its own, it zooms and searches.

use std::io::{self, Write};

use stackloom_analysis::call_tree::{CallTree, Node};
use stackloom_analysis::diff::Side;
use stackloom_analysis::matching::Matching;
use stackloom_analysis::{Cost, FileLabels, Profile, ProfileTree, Unit, text};
use stackloom_model::{FrameId, FunctionKind, Trace, printable};

use crate::flame::{Flame, Label};

const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 10.0;
const TOP: usize = 58;
const ROW: usize = 17;
const CHARACTER_WIDTH: f64 = 6.7;
/// Boxes under this share of the width are left out.
const SMALLEST: f64 = 1e-4;
/// A search knows the whole share of each function that has at least this one.
const SMALLEST_SEARCHED: f64 = 1e-3;

const STYLE: &str = "\
.stackloom text{font:11px ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace;fill:#1b1f27}\
.stackloom:not(:root){max-width:100%;height:auto}\
.stackloom .box rect{stroke:#fbfaf7;stroke-width:.4}\
.stackloom .title{font:600 15px system-ui,sans-serif}\
.stackloom .box{cursor:pointer}.stackloom .box text{pointer-events:none}\
.stackloom .box:hover rect{stroke:#1b1f27}.stackloom .found rect{fill:#e879f9}\
.stackloom .python text{font-weight:700}.stackloom .kernel text{font-style:italic}";

pub fn write(out: &mut dyn Write, profile: &Profile, trace: &Trace) -> io::Result<()> {
    let what = profile.weight.title();
    let title = match trace.header.command.as_str() {
        "" => what.into(),
        command => format!("{what} of {command}"),
    };
    let mut flame = Flame::default();
    let stacks = flame.add_by_line(profile, &trace.tables, |row| row.cost.amount);
    let totals = flame.tree.weigh(stacks).total;
    Graph { flame, totals, before: None, profile, trace }.write(out, &title)
}

/// The shape of the later side, red where a call's time grew and blue where it shrank. Its boxes are
/// functions, matched as `diff` matches them, so that a line which moved changes nothing.
pub fn write_difference(out: &mut dyn Write, sides: [Side; 2], title: &str) -> io::Result<()> {
    let matching = Matching::new(sides.map(|side| side.trace));
    let mut flame = Flame::default();
    let stacks = [0, 1].map(|number| {
        let Side { profile, trace } = sides[number];
        let text = |frame: FrameId| {
            let group = matching.group(number, trace.tables[frame].function);
            let function = &matching.functions[group as usize];
            function_text(&function.name, function.kind, &function.module)
        };
        let stacks = profile.costs().map(|(path, cost)| (CallTree::ROOT, path, cost));
        flame.add(profile, &trace.tables, stacks, text)
    });
    let [before, totals] = stacks.map(|stacks| flame.tree.weigh(stacks).total);
    let Side { profile, trace } = sides[1];
    Graph { flame, totals, before: Some(before), profile, trace }.write(out, title)
}

fn function_text(name: &str, kind: FunctionKind, module: &str) -> String {
    match kind {
        FunctionKind::Python => format!("{name} ({module})"),
        FunctionKind::Native => name.into(),
        FunctionKind::Kernel => format!("{name}_[k]"),
    }
}

struct Graph<'a> {
    flame: Flame,
    /// By node.
    totals: Vec<Cost>,
    before: Option<Vec<Cost>>,
    profile: &'a Profile,
    trace: &'a Trace,
}

impl Graph<'_> {
    fn share(&self, cost: Cost) -> f64 {
        cost.amount as f64 / self.totals[CallTree::ROOT].amount.max(1) as f64
    }

    fn write(&self, out: &mut dyn Write, title: &str) -> io::Result<()> {
        let is_shown = |node: Node| self.share(self.totals[node]) >= SMALLEST;
        let root = Some(CallTree::ROOT).filter(|&root| is_shown(root));
        let (mut boxes, mut next_left) = (Vec::new(), vec![0.0]);
        for node in root.into_iter().chain(self.flame.walk(is_shown)) {
            let depth = self.flame.tree.depth(node);
            let (left, share) = (next_left[depth], self.share(self.totals[node]));
            next_left.truncate(depth);
            next_left.extend([left + share, left]);
            boxes.push((node, depth, left, share));
        }
        let all = Label { text: "all".into(), kind: None };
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
            let label = if node == CallTree::ROOT { &all } else { self.flame.label(node) };
            let (x, width) =
                (MARGIN + left * (WIDTH - 2.0 * MARGIN), share * (WIDTH - 2.0 * MARGIN));
            let y = TOP + depth * ROW;
            let (class, corner) = match label.kind {
                Some(FunctionKind::Python) => ("python", 5),
                Some(FunctionKind::Kernel) => ("kernel", 0),
                Some(FunctionKind::Native) => ("native", 0),
                None => ("process", 0),
            };
            writeln!(
                out,
                "<g class=\"box {class}\" data-at=\"{left:.7} {share:.7} {depth}\" \
                 data-name=\"{name}\"><title>{name} ({})</title>\
                 <rect x=\"{x:.2}\" y=\"{y}\" width=\"{width:.2}\" height=\"{}\" rx=\"{corner}\" \
                 fill=\"{}\"/><text x=\"{:.2}\" y=\"{}\">{}</text></g>",
                self.amount(node, share),
                ROW - 1,
                self.fill(node, label),
                x + 4.0,
                y + 12,
                escape(&fitted(&label.text, width)),
                name = escape(&label.text),
            )?;
        }
        self.write_functions(out)?;
        writeln!(out, "<script>//<![CDATA[\n{}//]]></script>\n</svg>", include_str!("svg.js"))
    }

    /// For the search, since much of a function can lie in boxes that are too narrow to draw.
    fn write_functions(&self, out: &mut dyn Write) -> io::Result<()> {
        let tables = &self.trace.tables;
        let files = FileLabels::new(tables);
        let rows = ProfileTree::by_function(self.profile, tables).rows().into_iter();
        let shares = rows.map(|(frame, cost)| (frame, self.share(cost.total)));
        let searched =
            shares.filter(|&(frame, share)| !frame.is_none() && share >= SMALLEST_SEARCHED);
        let functions = Vec::from_iter(searched.map(|(frame, share)| {
            let function = tables.function_of(frame);
            let text =
                function_text(&tables[function.name], function.kind, files.of(tables, function));
            (printable(&text).into_owned(), share)
        }));
        let is_omitted = |&total: &Cost| !total.is_zero() && self.share(total) < SMALLEST;
        let is_whole = !self.totals.iter().any(is_omitted);
        let data = serde_json::json!({ "functions": functions, "isWhole": is_whole });
        writeln!(out, "<metadata>{}</metadata>", escape(&data.to_string()))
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

    fn amount(&self, node: Node, share: f64) -> String {
        let text = |cost: Cost| match self.profile.unit {
            Unit::Nanoseconds => text::duration(cost.amount),
            Unit::Bytes => text::bytes(cost.amount),
            Unit::Samples => text::counted(cost.amount, "sample"),
            Unit::Events => text::counted(cost.amount, "event"),
        };
        let now = format!("{}, {:.2}%", text(self.totals[node]), 100.0 * share);
        match &self.before {
            Some(before) => format!("{now}; before: {}", text(before[node])),
            None => now,
        }
    }

    fn fill(&self, node: Node, label: &Label) -> String {
        let Some(before) = &self.before else {
            return colour(label.kind, label.text.bytes().fold(0, u8::wrapping_add));
        };
        let (before, now) = (before[node].amount as f64, self.totals[node].amount as f64);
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
