"""Being a job's parent without the job, or whoever signals it, noticing. Linux only, and it knows nothing of memory."""
