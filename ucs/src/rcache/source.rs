//! The ways in which a cache learns of unmaps.

crate::choice! {
    /// How a cache learns that a range has lost its pages.
    #[non_exhaustive]
    pub enum Source {
        /// The library made the mapping, and says when it ends: see [`Owned`](super::Owned).
        Owned = "owned",
        /// The kernel reports unmaps of private anonymous memory.
        Userfaultfd = "userfaultfd" | "uffd",
        /// The application reports unmaps of private anonymous memory: see
        /// [`expect_reports`](super::expect_reports).
        External = "external",
    }
}

impl Source {
    pub(super) const ALL: [Self; 3] = [Self::Owned, Self::Userfaultfd, Self::External];
}
