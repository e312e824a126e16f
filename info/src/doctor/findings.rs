//! What the doctor has found. Every warning and problem comes with a remedy.

use std::fmt::Display;

use serde_json::{Value, json};

use crate::report::Report;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Area {
    Settings,
    Limits,
    Devices,
    Routes,
    Host,
    Peer,
}

impl Area {
    /// Its name in JSON, and its heading.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Settings => ("settings", "Settings"),
            Self::Limits => ("limits", "Limits"),
            Self::Devices => ("devices", "Devices and ports"),
            Self::Routes => ("routes", "Routes"),
            Self::Host => ("host", "Between two processes of this host"),
            Self::Peer => ("peer", "Between this host and the peer"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Level {
    Ok,
    /// Jobs may be slower or more fragile than they need be.
    Warning,
    /// Something that is there to be used does not work.
    Problem,
}

#[derive(PartialEq, Eq)]
struct Finding {
    area: Area,
    level: Level,
    text: String,
    remedy: Option<String>,
}

#[derive(Default)]
pub struct Findings(Vec<Finding>);

impl Findings {
    pub fn ok(&mut self, area: Area, text: impl Display) {
        self.add(area, Level::Ok, text, None);
    }

    pub fn warning(&mut self, area: Area, text: impl Display, remedy: impl Display) {
        self.add(area, Level::Warning, text, Some(remedy.to_string()));
    }

    pub fn problem(&mut self, area: Area, text: impl Display, remedy: impl Display) {
        self.add(area, Level::Problem, text, Some(remedy.to_string()));
    }

    fn add(&mut self, area: Area, level: Level, text: impl Display, remedy: Option<String>) {
        // The text may quote a peer.
        let text = text.to_string().replace(char::is_control, " ");
        let finding = Finding { area, level, text, remedy };
        if !self.0.contains(&finding) {
            self.0.push(finding);
        }
    }

    fn count(&self, level: Level) -> usize {
        self.0.iter().filter(|finding| finding.level == level).count()
    }

    pub fn has_problems(&self) -> bool {
        self.count(Level::Problem) > 0
    }

    pub fn show(mut self, report: &mut Report) {
        self.0.sort_by_key(|finding| finding.area);
        let mut list = Vec::new();
        for group in self.0.chunk_by(|a, b| a.area == b.area) {
            let (area, heading) = group[0].area.names();
            report.heading(heading);
            for Finding { level, text, remedy, .. } in group {
                let level = ["ok", "warning", "problem"][*level as usize];
                report.comment(format_args!("{level:>9}: {text}"));
                if let Some(remedy) = remedy {
                    report.comment(format_args!("   remedy: {remedy}"));
                }
                list.push(json!({ "area": area, "level": level, "text": text, "remedy": remedy }));
            }
        }
        let [problems, warnings] = [Level::Problem, Level::Warning].map(|level| self.count(level));
        report.comment(format_args!("\nProblems: {problems}, warnings: {warnings}"));
        let findings = Value::from(list);
        report.member(
            "doctor",
            json!({ "problems": problems, "warnings": warnings, "findings": findings }),
        );
    }
}
