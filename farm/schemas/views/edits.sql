-- The edits that were made to the residual stream.
-- Key: edit_id
CREATE VIEW edits AS
SELECT * FROM stored.edits;
