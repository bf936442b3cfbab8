//! Folded stacks: `process;root;…;leaf COUNT`.

use std::io::{self, Write};

use stackloom_analysis::Profile;
use stackloom_model::{Tables, printable};

use crate::flame::Flame;

pub fn write(out: &mut dyn Write, profile: &Profile, tables: &Tables) -> io::Result<()> {
    let mut flame = Flame::default();
    let stacks = flame.add_by_line(profile, tables, |row| row.count);
    let counts = flame.tree.weigh(stacks).own;
    // The format has no escapes, and Rust's `[u8; 4]` must not become two frames.
    let texts: Vec<_> =
        flame.labels.iter().map(|label| printable(&label.text).replace(';', ":")).collect();
    let (mut line, mut ends) = (String::new(), vec![0]);
    for node in flame.walk(|_| true) {
        let depth = flame.tree.depth(node);
        ends.truncate(depth);
        line.truncate(ends[depth - 1]);
        if depth > 1 {
            line.push(';');
        }
        line.push_str(&texts[flame.tree.group(node) as usize]);
        ends.push(line.len());
        if counts[node].amount > 0 {
            writeln!(out, "{line} {}", counts[node].amount)?;
        }
    }
    Ok(())
}
