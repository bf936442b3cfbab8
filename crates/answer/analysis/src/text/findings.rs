//! The numbered findings that open a report.

use std::io::{Result, Write};

use stackloom_model::printable;

use crate::findings::Finding;

pub fn write_findings(out: &mut dyn Write, findings: &[Finding]) -> Result<()> {
    for (number, finding) in (1..).zip(findings) {
        // A sentence stays on one line, so that it can be searched for and pasted.
        writeln!(out, "{number}. {}", printable(&finding.text))?;
        let is_new = findings[..number - 1].iter().all(|other| other.command != finding.command);
        if is_new {
            writeln!(out, "   $ {}", printable(&finding.command))?;
        }
    }
    Ok(())
}
